"""`joiner adopt`: takes over Karpenter's running nodes. Joiner's next pass makes their claims from the new tags."""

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
from joiner_cli.adoption.inventory import Adoptee
from joiner_cli.adoption.presence import running_karpenter
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.plan_report import table
from joiner_cli.survey import Survey

_RECHECK_SECONDS = 3  # less than Karpenter takes to start, should Argo CD bring it back


def adopt(joiner: Deployed, pools: list[str], dry_run: bool, say: Callable[[str], None]) -> dict[str, Any]:
    survey, config = Survey(joiner.aws, joiner.settings.cluster), joiner.config
    everything = inventory.adoptees(survey)
    theirs, known = {each.pool for each in everything}, {pool.name for pool in config.pools}
    for name in sorted(set(pools) - theirs - known):
        raise CommandError(f"neither Karpenter nor Joiner has a pool {name}{did_you_mean(name, theirs | known)}")
    ready = {name for name in theirs & known if config.cluster.mode_of(name) is Mode.ACTIVE}
    wanted = set(pools) or ready or theirs
    chosen = [each for each in everything if each.pool in wanted]
    refusals = list(_refusals(joiner, survey, config, chosen)) if chosen else []
    acts = not (dry_run or refusals)
    if acts:
        _carry_out(joiner, survey, everything, [each for each in chosen if not each.obstacle], say)
    if acts and chosen and joiner.table.pauses().stops_every_write(joiner.clock.now()):
        say("warning: every write is paused, so nothing looks after these nodes until joiner resume")
    if live := sorted({each.pool for each in chosen} & known - {pool.name for pool in joiner.files.pools}):
        say(
            f"warning: Joiner has pool {', '.join(live)} only from the cluster, so deleting that NodePool drains its "
            "nodes. Before you delete it, or uninstall a chart that owns it, add it to the files and deploy"
        )
    return {
        "cluster": survey.name,
        "dryRun": dry_run,
        "refusals": refusals,
        "nodes": [_row(each, acts) for each in chosen],
        "otherPools": sorted(theirs - wanted),
    }


def is_whole(report: dict[str, Any]) -> bool:
    return not report["refusals"] and all(each["outcome"] != "skipped" for each in report["nodes"])


def print_report(report: dict[str, Any], console: Console) -> None:
    nodes = report["nodes"]
    rows = [
        (
            each["node"],
            each["pool"],
            each["instance"] or "",
            each["createdAt"],
            each["outcome"],
            "\n".join(each["notes"]),
        )
        for each in nodes
    ]
    if rows:
        console.print(
            table("Karpenter's nodes", ("Node", "Pool", "Instance", "Created", "Outcome", "Reason"), rows), ""
        )
    outcomes = [each["outcome"] for each in nodes]
    if not nodes:
        lines = ["Karpenter has no node to adopt."]
    elif report["dryRun"] or report["refusals"]:
        lines = [f"Nothing was changed. {outcomes.count('adoptable')} node(s) can be adopted."]
    else:
        lines = [f"Adopted {outcomes.count('adopted')} node(s). joiner status shows them within two minutes."]
    if skipped := outcomes.count("skipped"):
        lines += [
            f"{skipped} node(s) stay Karpenter's, and would go with its CRDs. "
            "Start Karpenter until it has finished with them, stop it, and adopt again."
        ]
    if report["otherPools"]:
        lines += [f"Left to Karpenter, so keep its CRDs: pool {', '.join(report['otherPools'])}."]
    console.print("\n".join(lines), markup=False, soft_wrap=True)


def _refusals(joiner: Deployed, survey: Survey, config: Config, chosen: list[Adoptee]) -> Iterator[str]:
    pools, known = sorted({each.pool for each in chosen}), {pool.name for pool in config.pools}
    if sign := running_karpenter(survey.transport, joiner.clock.now()):
        yield f"Karpenter still manages pool {', '.join(pools)}: {sign}"
    for name in pools:
        if name not in known:
            yield f"Joiner has no pool {name}, and would drain its nodes; add the pool under that name, and deploy"
        elif (mode := config.cluster.mode_of(name)) is not Mode.ACTIVE:
            yield f"pool {name} has mode: {mode}; set it to active, and deploy"
    yield from inventory.compare_with_pools(joiner, survey, config, chosen)


def _carry_out(
    joiner: Deployed, survey: Survey, everything: list[Adoptee], due: list[Adoptee], say: Callable[[str], None]
) -> None:
    checked_at, done = joiner.clock.now(), 0
    try:
        for each in due:
            if joiner.clock.now() >= checked_at + _RECHECK_SECONDS:
                checked_at = joiner.clock.now()
                if sign := running_karpenter(survey.transport, checked_at):
                    raise CommandError(f"Karpenter has come back: {sign}")
            steps.adopt(survey, each)
            done += 1
            say(f"{done}/{len(due)} {each.name}")
        if due or not running_karpenter(survey.transport, joiner.clock.now()):
            left = (each.node_claim for each in everything if each not in due)
            steps.free_classes(survey, {karpenter.at(each, "spec", "nodeClassRef", "name") for each in left})
    except (AwsError, KubeError, CommandError) as error:
        raise CommandError(
            f"stopped after {done} of {len(due)} node(s): {error}. No pod was touched; run joiner adopt again to go on"
        ) from error
    finally:
        if done:
            pause.wake(joiner, say)


def _row(each: Adoptee, has_acted: bool) -> dict[str, Any]:
    notes = [f"kept though {words}" for words in each.differences.values()]
    notes += ["it is past its pool's expireAfter, so it will be replaced within the budgets"] * each.has_expired
    notes += ["its instance has ended, so only its NodeClaim goes"] * each.has_ended
    return {
        "node": each.name,
        "nodeClaim": each.node_claim["metadata"]["name"],
        "instance": each.instance and each.instance.id,
        "pool": each.pool,
        "createdAt": rfc3339(each.created_at),
        "outcome": "skipped"
        if each.obstacle
        else "ended"
        if each.has_ended
        else "adopted"
        if has_acted
        else "adoptable",
        "notes": [each.obstacle] if each.obstacle else notes,
    }
