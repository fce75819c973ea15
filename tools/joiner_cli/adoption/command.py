"""`joiner adopt`: takes over Karpenter's running nodes.

The command retags the instances and writes no records. Joiner's next pass builds its NodeClaims from the new tags.
"""

from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console

from joiner.aws.clients import AwsError
from joiner.kube import karpenter
from joiner.kube.transport import KubeError
from joiner.manifests.findings import did_you_mean
from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Config, Mode
from joiner_cli import pause
from joiner_cli.adoption import inventory, steps
from joiner_cli.adoption.inventory import KarpenterNode
from joiner_cli.adoption.karpenter_controller import sign_of_karpenter, wait_until_stopped
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.eks_cluster import EksCluster
from joiner_cli.tables import table

_RECHECK_SECONDS = 3  # less than Karpenter takes to start, in case a tool such as Argo CD brings it back


def adopt(joiner: Deployed, pools: list[str], dry_run: bool, say: Callable[[str], None]) -> dict[str, Any]:
    """Adopts Karpenter's nodes in `pools`, and returns the JSON report. Changes nothing if there is any refusal.

    With no pool named, it takes the pools that are active in Joiner. If none is, it takes all of Karpenter's pools, so
    that the report says what is in the way.
    """
    eks = EksCluster(joiner.aws, joiner.settings.cluster)
    config = joiner.config
    if not dry_run:
        wait_until_stopped(eks.transport, joiner.clock, say)
    all_nodes = inventory.list_karpenter_nodes(eks)
    karpenter_pools = {node.pool for node in all_nodes}
    joiner_pools = {pool.name for pool in config.pools}
    if unknown := sorted(set(pools) - karpenter_pools - joiner_pools):
        hint = did_you_mean(unknown[0], karpenter_pools | joiner_pools)
        raise CommandError(f"neither Karpenter nor Joiner has a pool {unknown[0]}{hint}")
    active_pools = {name for name in karpenter_pools & joiner_pools if config.cluster.mode_of(name) is Mode.ACTIVE}
    selected_pools = set(pools) or active_pools or karpenter_pools
    selected = [node for node in all_nodes if node.pool in selected_pools]

    refusals = list(_refusals(joiner, eks, config, selected)) if selected else []
    will_act = not (dry_run or refusals)
    if will_act:
        _adopt_nodes(joiner, eks, all_nodes, [node for node in selected if not node.skip_reason], say)

    if will_act and selected and joiner.table.pauses().stops_every_write(joiner.clock.now()):
        say("warning: every write is paused, so nothing looks after these nodes until joiner resume")
    live_only_pools = joiner_pools - {pool.name for pool in joiner.file_config.pools}
    if at_risk := sorted({node.pool for node in selected} & live_only_pools):
        say(
            f"warning: Joiner has pool {', '.join(at_risk)} only from the cluster, so deleting that NodePool drains "
            "its nodes. Before you delete it, or uninstall a chart that owns it, add it to the files and deploy"
        )
    return {
        "cluster": eks.name,
        "dryRun": dry_run,
        "refusals": refusals,
        "nodes": [_node_json(node, will_act) for node in selected],
        "otherPools": sorted(karpenter_pools - selected_pools),
    }


def is_complete(report: dict[str, Any]) -> bool:
    """Whether the report has no refusal and no skipped node."""
    return not report["refusals"] and all(node["outcome"] != "skipped" for node in report["nodes"])


def print_report(report: dict[str, Any], console: Console) -> None:
    """Prints a report from `adopt` as a table of nodes, and then what the user should do next."""
    nodes = report["nodes"]
    if nodes:
        columns = ("Node", "Pool", "Instance", "Created", "Outcome", "Reason")
        console.print(table("Karpenter's nodes", columns, map(_node_row, nodes)), "")
    outcomes = [node["outcome"] for node in nodes]
    if not nodes:
        lines = ["Karpenter has no node to adopt."]
    elif report["dryRun"] or report["refusals"]:
        lines = [f"Nothing was changed. {outcomes.count('adoptable')} node(s) can be adopted."]
    else:
        lines = [f"Adopted {outcomes.count('adopted')} node(s). joiner status shows them within two minutes."]
    if skipped := outcomes.count("skipped"):
        lines.append(
            f"{skipped} node(s) stay Karpenter's, and would go with its CRDs. "
            "Start Karpenter until it has finished with them, stop it, and adopt again."
        )
    if report["otherPools"]:
        lines.append(f"Left to Karpenter, so keep its CRDs: pool {', '.join(report['otherPools'])}.")
    console.print("\n".join(lines), markup=False, soft_wrap=True)


def _refusals(joiner: Deployed, eks: EksCluster, config: Config, nodes: list[KarpenterNode]) -> Iterator[str]:
    """Yields each reason why adopting the nodes would be unsafe. Also fills in how each node compares with its pool."""
    pools = sorted({node.pool for node in nodes})
    joiner_pools = {pool.name for pool in config.pools}
    if sign := sign_of_karpenter(eks.transport, joiner.clock.now()):
        yield f"Karpenter still manages pool {', '.join(pools)}: {sign.message}"
    for name in pools:
        if name not in joiner_pools:
            yield f"Joiner has no pool {name}, and would drain its nodes; add the pool under that name, and deploy"
        elif (mode := config.cluster.mode_of(name)) is not Mode.ACTIVE:
            yield f"pool {name} has mode: {mode}; set it to active, and deploy"
    yield from inventory.compare_with_pools(joiner, eks, config, nodes)


def _adopt_nodes(
    joiner: Deployed,
    eks: EksCluster,
    all_nodes: list[KarpenterNode],
    to_adopt: list[KarpenterNode],
    say: Callable[[str], None],
) -> None:
    """Adopts the nodes one at a time, and stops if Karpenter starts again.

    Afterwards, it takes Karpenter's finalizer off each EC2NodeClass that none of the remaining nodes uses.
    """
    checked_at = joiner.clock.now()
    adopted = 0
    try:
        for node in to_adopt:
            if joiner.clock.now() >= checked_at + _RECHECK_SECONDS:
                checked_at = joiner.clock.now()
                if sign := sign_of_karpenter(eks.transport, checked_at):
                    raise CommandError(f"Karpenter has come back: {sign.message}")
            steps.adopt_node(eks, node)
            adopted += 1
            say(f"{adopted}/{len(to_adopt)} {node.name}")
        # With no node to adopt, nothing has checked yet that Karpenter is stopped.
        if to_adopt or not sign_of_karpenter(eks.transport, joiner.clock.now()):
            remaining = (node.node_claim for node in all_nodes if node not in to_adopt)
            classes_in_use = {karpenter.value_at(claim, "spec", "nodeClassRef", "name") for claim in remaining}
            steps.release_node_classes(eks, classes_in_use)
    except (AwsError, KubeError, CommandError) as error:
        raise CommandError(
            f"stopped after {adopted} of {len(to_adopt)} node(s): {error}. "
            "No pod was touched; run joiner adopt again to go on"
        ) from error
    finally:
        if adopted:
            pause.wake(joiner, say)


def _node_json(node: KarpenterNode, has_acted: bool) -> dict[str, Any]:
    return {
        "node": node.name,
        "nodeClaim": node.node_claim["metadata"]["name"],
        "instance": node.instance and node.instance.id,
        "pool": node.pool,
        "createdAt": rfc3339(node.created_at),
        "outcome": _outcome(node, has_acted),
        "notes": _notes(node),
    }


def _outcome(node: KarpenterNode, has_acted: bool) -> str:
    if node.skip_reason:
        return "skipped"
    if node.has_ended:
        return "ended"
    return "adopted" if has_acted else "adoptable"


def _notes(node: KarpenterNode) -> list[str]:
    if node.skip_reason:
        return [node.skip_reason]
    notes = [f"kept though {description}" for description in node.drifts.values()]
    if node.has_expired:
        notes.append("it is past its pool's expireAfter, so it will be replaced within the budgets")
    if node.has_ended:
        notes.append("its instance has ended, so only its NodeClaim goes")
    return notes


def _node_row(node: dict[str, Any]) -> tuple[str, ...]:
    notes = "\n".join(node["notes"])
    return node["node"], node["pool"], node["instance"] or "", node["createdAt"], node["outcome"], notes
