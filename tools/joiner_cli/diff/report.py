"""Builds the JSON report of `joiner diff`: what the step from one configuration to another does to a cluster."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from joiner.manifests.objects import Objects
from joiner.model.config import fingerprints
from joiner.model.config.cluster import Config, Mode
from joiner.model.ec2.catalog import Catalog
from joiner.model.plan import Blocker, Removal
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning import savings_estimate
from joiner.planning.disruption.blockers import Blockers
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.causes import cause_of
from joiner.planning.disruption.drift import drifts
from joiner.planning.shadow import pool_of
from joiner_cli.diff import account_changes
from joiner_cli.savings import cluster_snapshot
from joiner_cli.savings.report import HOURS_A_MONTH, Json, notes_on_prices

# The settings whose effect is over time, or on another autoscaler. A change of one is only noted.
_NOT_JUDGED: dict[str, Callable[[Config], object]] = {
    "mode": lambda config: (config.cluster.mode, config.cluster.pool_modes),
    "sleep": lambda config: config.cluster.sleeps,
    "headroom": lambda config: config.cluster.buffers,
    "a spot share": lambda config: config.cluster.spot_shares,
    "a pool's replicas": lambda config: {
        pool.name: pool.replicas for pool in config.pools if pool.replicas is not None
    },
}


def as_json(
    base_config: Config, head_config: Config, objects: Objects, catalog: Catalog, zones: Sequence[str], now: float
) -> Json:
    """Returns the report, without the cluster's name. Only the nodes of BASE's pools are priced and judged."""
    pools = {pool.name for pool in base_config.pools}
    base = cluster_snapshot.of_pools(base_config, pools, objects, catalog, zones, now)
    head = cluster_snapshot.of_pools(head_config, pools, objects, catalog, zones, now)
    base, head = _as_built_from(base, base), _as_built_from(base, head)

    base_due: dict[str, Removal] = {}  # by node name
    head_due: dict[str, Removal] = {}
    replaced = []
    doubts = Counter[tuple[str, str]]()  # by pool and sentence
    for before, after in zip(candidates_of(base), candidates_of(head), strict=True):
        old, new = _causes(before), _causes(after)
        if head_template := head.node_templates.get(after.claim.pool):
            for change in account_changes.changes_for(
                after.node, base.node_templates[before.claim.pool], head_template
            ):
                if change.drift:
                    new[change.drift] = after.removal(Reason.DRIFTED, change.drift)
                if change.doubt:
                    doubts[after.claim.pool, change.doubt] += 1
        if added := [removal for key, removal in new.items() if key not in old]:
            replaced.append((after, added))
        base_due |= {removal.node: removal for removal in old.values()}
        head_due |= {removal.node: removal for removal in reversed(new.values())}

    base_fleet = savings_estimate.repack(_without_protection(base), base_due, spares_jobs=False)
    head_fleet = savings_estimate.repack(_without_protection(head), head_due, spares_jobs=False)
    blockers = {candidate.node.name: blocker for candidate, blocker in head_fleet.staying.items()}
    blockers_now = Blockers(head)
    for candidate, removals in replaced:
        if blocker := blockers_now.for_replacement(candidate, removals[0]):
            blockers.setdefault(candidate.node.name, blocker)
    return {
        "nodes": len(base.state.claims),
        "drifted": [_drifted_json(node, removals, blockers.get(node.node.name)) for node, removals in replaced],
        "podsRestarted": sum(len(candidate.workload_pods) for candidate, _ in replaced),
        "unschedulable": list(_newly_unschedulable(base, head)),
        "monthlyCost": {
            "now": _monthly(sum(claim.offering.price for claim in base.state.claims if claim.offering)),
            "base": _monthly(base_fleet.hourly_cost),
            "head": _monthly(head_fleet.hourly_cost),
        },
        "illustrativePrices": catalog.has_formula_prices,
        "notes": [
            *(f"{count} node(s) of pool {pool}: {doubt}" for (pool, doubt), count in doubts.items()),
            *_notes_on_configs(base_config, head_config),
            *_notes_on_nodes(base, head),
            *notes_on_prices(head, [claim.offering.capacity_type for claim in head.state.claims if claim.offering]),
            f"Without an account, every selector is assumed to match, with a subnet in each of {', '.join(zones)}. "
            "Nodes are assumed to run the AMI that BASE selects. A new AMI behind an unchanged selector, "
            "EC2's capacity and pending pods are left out.",
        ],
    }


def _as_built_from(base: Snapshot, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot with each node taken to be built from BASE, unless it is built from this snapshot's pool.

    A node's own fingerprint would hide the change if BASE is not quite what was deployed.
    """
    claims = []
    for claim in snapshot.state.claims:
        own_template = snapshot.node_templates.get(claim.pool)
        if not (own_template and claim.fingerprint == own_template.fingerprint):
            claim = replace(claim, fingerprint=base.node_templates[claim.pool].fingerprint)
        claims.append(claim)
    return replace(snapshot, state=replace(snapshot.state, claims=tuple(claims)))


def _without_protection(snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot without PodDisruptionBudgets and do-not-disrupt, which only delay where a fleet settles."""
    return replace(
        snapshot,
        pod_budgets=(),
        pods=tuple(replace(pod, protected_by="") if pod.protected_by else pod for pod in snapshot.pods),
        nodes=tuple(replace(node, protected_by="") for node in snapshot.nodes),
    )


def _causes(candidate: Candidate) -> dict[str, Removal]:
    """Returns every reason for which the node is due to be replaced, by a key that is the same under BASE and HEAD."""
    causes = {}
    first = cause_of(candidate)
    if first and first.reason is not Reason.DRIFTED and candidate.pool_status.disruption_blocker is None:
        causes[first.reason.value] = first
    if node_template := candidate.snapshot.node_templates.get(candidate.claim.pool):
        for drift in drifts(candidate, node_template):
            if drift.key not in candidate.node.ignored_drift:
                causes[drift.key] = candidate.removal(Reason.DRIFTED, drift.description)
    return causes


def _drifted_json(candidate: Candidate, removals: list[Removal], blocker: Blocker | None) -> Json:
    return {
        "node": candidate.node.name,
        "pool": candidate.claim.pool,
        "code": removals[0].reason.value,
        "reason": "; ".join(removal.detail for removal in removals),
        "pods": len(candidate.workload_pods),
        "blockedBy": {"code": blocker.code.value, "reason": blocker.message} if blocker else None,
    }


def _newly_unschedulable(base: Snapshot, head: Snapshot) -> Iterator[Json]:
    """Yields the pods that would get no node under HEAD if the pools' nodes went, and would get one under BASE.

    Which pods of a workload a limit leaves out is arbitrary, so they are compared by number.
    """
    already = Counter(entry.pod.workload for entry in savings_estimate.unschedulable_without_nodes(base))
    for entry in savings_estimate.unschedulable_without_nodes(head):
        already[entry.pod.workload] -= 1
        if already[entry.pod.workload] < 0:
            yield {
                "pod": entry.pod.key,
                "workload": entry.pod.workload,
                "code": entry.code.value,
                "reason": entry.reason,
            }


def _notes_on_configs(base: Config, head: Config) -> Iterator[str]:
    if changed := [name for name, setting in _NOT_JUDGED.items() if setting(base) != setting(head)]:
        yield f"The change of {' and of '.join(changed)} may launch or remove further nodes, and is not judged."
    if not head.pools:
        yield "HEAD has no pool at all. Joiner takes that for a mistake, and removes no node."
    if inactive := [pool.name for pool in head.pools if head.cluster.mode_of(pool.name) is not Mode.ACTIVE]:
        yield f"Pool {', '.join(inactive)} is not active, and is judged as if it were."
    if head.cluster.live_pools:
        yield "Live pools are left out. One that has the name of a removed pool would take over its nodes."


def _notes_on_nodes(base: Snapshot, head: Snapshot) -> Iterator[str]:
    claimed = {claim.node for claim in base.state.claims}
    others = [node for node in base.nodes if node.name not in claimed]
    if unpriced := sum(pool_of(node) in base.node_templates for node in others):
        yield f"{unpriced} node(s) of the pools are not judged, as the catalogue lacks their types; give --catalog."
    if foreign := len(others) - unpriced:
        yield f"{foreign} node(s) are in no pool of BASE, so they are neither judged nor priced."
    if not base.pod_budgets:
        yield "The input has no PodDisruptionBudget, so none is shown to hold a node up."
    outdated = 0
    for candidate in candidates_of(base):
        templates = filter(None, (snapshot.node_templates.get(candidate.claim.pool) for snapshot in (base, head)))
        outdated += all(fingerprints.changed_fields(candidate.node.fingerprint, each.fingerprint) for each in templates)
    if outdated:
        yield f"{outdated} node(s) were built from neither BASE nor HEAD, so they may be replaced in any case."


def _monthly(hourly_cost: float) -> float:
    return round(hourly_cost * HOURS_A_MONTH, 2)
