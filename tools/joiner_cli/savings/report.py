"""Builds the JSON report of `joiner savings`. The tables and the HTML page are both drawn from this report."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from joiner.model.clock import rfc3339
from joiner.model.ec2.catalog import RESERVED, SPOT, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, HOST_PORT_PREFIX, MEMORY, Resources
from joiner.model.plan import BlockCode, NewNode, Removal
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import state_node_of, total_requests
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.drift import first_drift
from joiner.planning.nodeclaim import transitions
from joiner.planning.savings_estimate import Repacking, repack
from joiner_cli import cpu_speeds
from joiner_cli.savings import causes
from joiner_cli.savings.cluster_snapshot import STAND_IN_CLASS_PREFIX

HOURS_A_MONTH = 730
Json = dict[str, Any]


def as_json(snapshot: Snapshot, cluster_name: str, notes: Iterable[str] = ()) -> Json:
    """Repacks the cluster, and returns its nodes and cost before and after, with what blocks further savings."""
    drifted = _drifted_nodes(snapshot)
    repacking = repack(snapshot, drifted)
    arrivals = {placement.node: placement.pods for placement in repacking.plan.place}
    staying = [candidate for candidate in repacking.nodes if candidate in repacking.staying]
    leaving = [candidate for candidate in repacking.nodes if candidate not in repacking.staying]
    before = [_existing_node_json(candidate, ()) for candidate in repacking.nodes]
    after = [_existing_node_json(candidate, arrivals.get(candidate.node.name, ())) for candidate in staying]
    after += [_new_node_json(snapshot, node) for node in repacking.plan.launch]
    cost_before = _hourly_cost(before)
    cost_after = _hourly_cost(after)
    lower_bound = round(min(repacking.lower_bound, cost_after), 6)
    return {
        "cluster": cluster_name,
        "at": rfc3339(snapshot.now),
        "illustrativePrices": snapshot.catalog.has_formula_prices,
        "hourlyCost": {"now": cost_before, "joiner": cost_after, "lowerBound": lower_bound},
        "monthlySaving": round((cost_before - cost_after) * HOURS_A_MONTH, 2),
        "cpuSpeed": {
            "now": cpu_speeds.mean_speed(snapshot.catalog, (node["instanceType"] for node in before)),
            "joiner": cpu_speeds.mean_speed(snapshot.catalog, (node["instanceType"] for node in after)),
        },
        "cpuSlowdown": cpu_speeds.slowdown(snapshot, repacking.plan.launch) if cost_after < cost_before else None,
        "podsMoved": sum(len(candidate.reschedulable_pods) for candidate in leaving),
        "byPool": _by_pool(before, after),
        "byCause": _by_cause(snapshot, repacking, leaving, cost_before - cost_after),
        "moves": _moves(repacking),
        "drifted": [
            {"node": removal.node, "reason": removal.detail}
            for candidate in leaving
            if (removal := drifted.get(candidate.node.name))
        ],
        "before": sorted(before, key=_most_expensive_first),
        "after": sorted(after, key=_most_expensive_first),
        "blockers": _blockers(repacking, arrivals),
        "rules": sorted(
            _one_per_node_workloads(snapshot, repacking), key=lambda rule: (-rule["nodes"], rule["workload"])
        ),
        "notes": [*notes, *_notes_on_inputs(snapshot, before + after), *_notes_on_plan(snapshot, repacking, leaving)],
    }


def used_share(node: Json) -> float:
    """Returns the fraction that is requested of the node's most requested resource, from 0 to 1."""
    shares = (node["requested"][name] / amount for name, amount in node["allocatable"].items() if amount)
    return float(min(max(shares, default=0), 1))


def _drifted_nodes(snapshot: Snapshot) -> dict[str, Removal]:
    """Returns, by name, the nodes that their pools no longer allow. Joiner replaces those whatever it costs."""
    drifted = {}
    for candidate in candidates_of(snapshot):
        is_stand_in = candidate.pool is not None and candidate.pool.node_class.startswith(STAND_IN_CLASS_PREFIX)
        if not is_stand_in and (drift := first_drift(candidate)):
            drifted[candidate.node.name] = candidate.removal(Reason.DRIFTED, drift.description)
    return drifted


def _by_pool(before: list[Json], after: list[Json]) -> list[Json]:
    """Returns each pool's nodes and cost, the largest saving first. A pool that takes over pods saves less than 0."""
    rows = []
    for pool in sorted({node["pool"] for node in before + after}):
        now, joiner = ([node for node in nodes if node["pool"] == pool] for nodes in (before, after))
        rows.append(
            {
                "pool": pool,
                "nodes": {"now": len(now), "joiner": len(joiner)},
                "hourlyCost": {"now": _hourly_cost(now), "joiner": _hourly_cost(joiner)},
                "monthlySaving": round((_hourly_cost(now) - _hourly_cost(joiner)) * HOURS_A_MONTH, 2),
            }
        )
    return sorted(rows, key=lambda row: -row["monthlySaving"])


def _by_cause(snapshot: Snapshot, repacking: Repacking, leaving: list[Candidate], total: float) -> dict[str, float]:
    """Returns the monthly saving for each cause, in cents that add up to the whole."""
    hourly = causes.split(snapshot, leaving, repacking.plan.launch)
    monthly = {cause: round(amount * HOURS_A_MONTH, 2) + 0.0 for cause, amount in hourly.items()}
    largest = max(monthly, key=lambda cause: abs(monthly[cause]))
    rounding_error = round(total * HOURS_A_MONTH, 2) - sum(monthly.values())
    return monthly | {largest: round(monthly[largest] + rounding_error, 2) + 0.0}


def _moves(repacking: Repacking) -> list[Json]:
    """Returns what would move, by workload, the workload with the most pods first."""
    types = {candidate.node.name: candidate.claim.offering for candidate in repacking.nodes}
    arrivals = [(node.offerings[0], node.real_pods) for node in repacking.plan.launch]
    arrivals += [(offering, each.real_pods) for each in repacking.plan.place if (offering := types.get(each.node))]
    moves: dict[str, Json] = defaultdict(lambda: {"pods": set(), "from": set(), "to": set()})
    for offering, pods in arrivals:
        for pod in pods:
            move = moves[pod.workload]
            move["pods"].add(pod.key)
            move["from"].add(pod.node)
            move["to"].add(f"{offering.instance_type} {offering.capacity_type}")
    rows = [{"workload": name} | {key: sorted(each) for key, each in move.items()} for name, move in moves.items()]
    return sorted(rows, key=lambda row: (-len(row["pods"]), row["workload"]))


def _existing_node_json(candidate: Candidate, arrivals: Iterable[Pod]) -> Json:
    """Returns the entry for an existing node, counting the pods that would move to it."""
    node = candidate.node
    claim = candidate.claim
    pods = [pod for pod in (*candidate.snapshot.pods_on(node), *arrivals) if not pod.finished]
    assert claim.offering is not None
    requested = total_requests(pods, candidate.snapshot.storage)
    return _node_json(node.name, claim.pool, claim.offering, node.allocatable, requested, len(pods))


def _new_node_json(snapshot: Snapshot, node: NewNode) -> Json:
    """Returns the entry for a planned node, as it would be once launched, with its DaemonSet pods."""
    offering = node.offerings[0]
    claim = transitions.planned(snapshot, node, "new", "", snapshot.now)
    claim = transitions.started(snapshot, claim, "new", "", offering, snapshot.now)
    state_node = state_node_of(snapshot, None, claim)
    state_node = state_node.with_pods((*state_node.pods, *node.pods), snapshot.storage)
    return _node_json(None, node.pool, offering, state_node.allocatable, state_node.requested, len(state_node.pods))


def _node_json(
    name: str | None, pool: str, offering: Offering, allocatable: Resources, requested: Resources, pod_count: int
) -> Json:
    gpus = [resource for resource, amount in allocatable.items() if resource.endswith("/gpu") and amount]
    shown = [CPU, MEMORY, *gpus]
    divisors = {CPU: 1000}  # millicores are shown as cores
    return {
        "node": name,
        "pool": pool,
        "instanceType": offering.instance_type,
        "capacityType": offering.capacity_type,
        "zone": offering.zone,
        "hourlyPrice": offering.price,
        "pods": pod_count,
        "requested": {resource: requested.get(resource, 0) / divisors.get(resource, 1) for resource in shown},
        "allocatable": {resource: allocatable.get(resource, 0) / divisors.get(resource, 1) for resource in shown},
    }


def _blockers(repacking: Repacking, arrivals: Mapping[str, Iterable[Pod]]) -> list[Json]:
    """Returns each blocker with the nodes that it keeps, the blocker with the most idle cost first.

    A node's idle share is what is left of its most requested resource, once other nodes' pods have moved in.
    """
    nodes_by_blocker = defaultdict(list)
    for candidate, (code, reason) in repacking.staying.items():
        if code is not BlockCode.NO_SAVING:
            node = _existing_node_json(candidate, arrivals.get(candidate.node.name, ()))
            nodes_by_blocker[code, reason].append(node)
    blockers = [
        {
            "code": code.value,
            "reason": reason,
            "nodes": sorted(node["node"] for node in nodes),
            "hourlyCost": _hourly_cost(nodes),
            "idleHourlyCost": round(sum(node["hourlyPrice"] * (1 - used_share(node)) for node in nodes), 6),
        }
        for (code, reason), nodes in nodes_by_blocker.items()
    ]
    return sorted(blockers, key=lambda blocker: (-blocker["idleHourlyCost"], blocker["reason"]))


def _one_per_node_workloads(snapshot: Snapshot, repacking: Repacking) -> Iterator[Json]:
    """Yields the workloads of which no two pods can share a node, because of anti-affinity or a host port."""
    pods = [pod for candidate in repacking.nodes for pod in candidate.reschedulable_pods]
    replicas = Counter(pod.workload for pod in pods)
    sample_pods = {pod.workload: pod for pod in pods if replicas[pod.workload] > 1}
    for workload, pod in sample_pods.items():
        required_terms = (term for term in pod.shape.anti_affinity if term.key == labels.HOSTNAME and not term.weight)
        if any(term.selector.matches(pod.namespace, pod.labels, snapshot.namespaces) for term in required_terms):
            yield {"workload": workload, "rule": "podAntiAffinity", "nodes": replicas[workload]}
        elif any(name.startswith(HOST_PORT_PREFIX) for name in pod.shape.requests):
            yield {"workload": workload, "rule": "hostPort", "nodes": replicas[workload]}


def notes_on_prices(snapshot: Snapshot, capacity_types: Collection[str]) -> Iterator[str]:
    """Yields a note if the prices of nodes of these capacity types are not real."""
    if snapshot.catalog.has_formula_prices:
        yield "Prices are illustrative, from a formula. For real ones, run joiner catalog and give --catalog."
    elif not snapshot.catalog.spot and SPOT in capacity_types:
        yield "The catalogue has no spot prices, so spot nodes are shown at on-demand prices."


def _notes_on_inputs(snapshot: Snapshot, nodes: list[Json]) -> Iterator[str]:
    """Yields notes on the prices and pools that were assumed, and on the nodes that were left out."""
    yield from notes_on_prices(snapshot, {node["capacityType"] for node in nodes})

    stand_ins = [pool.name for pool in snapshot.pools if pool.node_class.startswith(STAND_IN_CLASS_PREFIX)]
    if stand_ins and snapshot.unmanaged_pools:
        yield (
            f"No NodePool covers the nodes of {', '.join(stand_ins)}, so their pods go to the NodePools that there "
            "are. Joiner does not remove such nodes; you would."
        )
    elif stand_ins:
        yield (
            "There is no NodePool of Karpenter's, so each group of nodes is given one with its own taints, "
            "architecture, capacity type and zones, which may buy its own families and c, m and r types of "
            "generation 5 and later, up to the size of its largest node."
        )

    node_types = [node.labels.get(labels.INSTANCE_TYPE, "") for node in snapshot.nodes]
    if unpriced := [name for name in node_types if name not in snapshot.catalog.types]:
        if missing_types := ", ".join(sorted(set(filter(None, unpriced)))):
            reason = f"the catalogue lacks {missing_types}; give one from joiner catalog"
        else:
            reason = "they have no instance type"
        yield f"{len(unpriced)} node(s) are left out, of {len(node_types)}, as {reason}."
    if any(node["capacityType"] == RESERVED for node in nodes):
        yield "Reserved nodes count as paid for, and no reservation is used for new ones."


def _notes_on_plan(snapshot: Snapshot, repacking: Repacking, leaving: list[Candidate]) -> Iterator[str]:
    """Yields notes on what the saving depends on that the user might not accept, such as pods moving to spot."""
    moved_pods = [pod for candidate in leaving for pod in candidate.reschedulable_pods]
    if unsized := sum(CPU not in pod.shape.requests or MEMORY not in pod.shape.requests for pod in moved_pods):
        yield f"{unsized} moved pod(s) lack a CPU or memory request, and count as needing none. Set those first."

    leaving_by_name = {candidate.node.name: candidate for candidate in leaving}
    to_spot = 0
    to_other_arch = 0
    for new_node in repacking.plan.launch:
        offering = new_node.offerings[0]
        arch = snapshot.catalog.types[offering.instance_type].arch
        for pod in new_node.pods:
            if pod.node not in leaving_by_name:
                continue
            origin = leaving_by_name[pod.node]
            if offering.capacity_type == SPOT and not origin.is_spot:
                to_spot += 1
            if origin.node.labels.get(labels.ARCH, arch) != arch:
                to_other_arch += 1
    if to_spot:
        yield f"{to_spot} pod(s) move from on-demand to spot, as their pools allow it."
    if to_other_arch:
        yield f"{to_other_arch} pod(s) move to another architecture, as their pools allow it. Their images must too."
    if repacking.pods_left_out:
        yield f"The lower bound leaves out {repacking.pods_left_out} pod(s) that no new node could hold."


def _hourly_cost(nodes: list[Json]) -> float:
    return float(round(sum(node["hourlyPrice"] for node in nodes), 6))


def _most_expensive_first(node: Json) -> tuple[float, str]:
    return -node["hourlyPrice"], node["node"] or ""
