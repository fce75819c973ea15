"""What `joiner savings` found, as JSON. The table and the page are both drawn from this."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from joiner.model.clock import rfc3339
from joiner.model.ec2.catalog import SPOT, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, HOST_PORT_PREFIX, MEMORY, Resources
from joiner.model.plan import BlockCode, NewNode
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import state_node_of, total_requests
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.nodeclaim import transitions
from joiner.planning.savings_estimate import Repacking, repack

HOURS_A_MONTH = 730
Json = dict[str, Any]


def report(snapshot: Snapshot, name: str, notes: Iterable[str] = ()) -> Json:
    found = repack(snapshot)
    arrivals = {each.node: each.pods for each in found.plan.place}
    before = [_existing(each, ()) for each in found.nodes]
    after = [_existing(each, arrivals.get(each.node.name, ())) for each in found.nodes if each in found.staying]
    after += [_new(snapshot, node) for node in found.plan.launch]
    now, joiner = _cost(before), _cost(after)
    return {
        "cluster": name,
        "at": rfc3339(snapshot.now),
        "illustrativePrices": snapshot.catalog.illustrative,
        "hourlyCost": {"now": now, "joiner": joiner, "lowerBound": round(min(found.lower_bound, joiner), 6)},
        "monthlySaving": round((now - joiner) * HOURS_A_MONTH, 2),
        "podsMoved": sum(len(each.reschedulable_pods) for each in found.nodes if each not in found.staying),
        "before": sorted(before, key=_dearest_first),
        "after": sorted(after, key=_dearest_first),
        "blockers": _blockers(found),
        "rules": sorted(_rules(found), key=lambda each: (-each["nodes"], each["workload"])),
        "notes": [*notes, *_notes(snapshot, before + after), *_conditions(snapshot, found)],
    }


def _existing(each: Candidate, arrivals: Iterable[Pod]) -> Json:
    pods = [pod for pod in (*each.snapshot.pods_on(each.node), *arrivals) if not pod.finished]
    assert each.claim.offering is not None
    load = total_requests(pods, each.snapshot.storage)
    return _node(each.node.name, each.claim.pool, each.claim.offering, each.node.allocatable, load, len(pods))


def _new(snapshot: Snapshot, node: NewNode) -> Json:
    claim = transitions.planned(snapshot, node, "new", "", snapshot.now)
    host = state_node_of(
        snapshot, None, transitions.started(snapshot, claim, "new", "", node.offerings[0], snapshot.now)
    )
    host = host.with_pods((*host.pods, *node.pods), snapshot.storage)  # beside its DaemonSets' pods
    return _node(None, node.pool, node.offerings[0], host.allocatable, host.requested, len(host.pods))


def _node(name: str | None, pool: str, offering: Offering, room: Resources, load: Resources, pods: int) -> Json:
    shown = [CPU, MEMORY, *(each for each in room if each.endswith("/gpu") and room[each])]
    unit = {CPU: 1000}
    return {
        "node": name,
        "pool": pool,
        "instanceType": offering.instance_type,
        "capacityType": offering.capacity_type,
        "zone": offering.zone,
        "hourlyPrice": offering.price,
        "pods": pods,
        "requested": {each: load.get(each, 0) / unit.get(each, 1) for each in shown},
        "allocatable": {each: room.get(each, 0) / unit.get(each, 1) for each in shown},
    }


def _blockers(found: Repacking) -> list[Json]:
    """A node's idle share is what is left of its most requested resource, once other nodes' pods have moved in."""
    arrivals, alike = {each.node: each.pods for each in found.plan.place}, defaultdict(list)
    for each, (code, reason) in found.staying.items():
        if code is not BlockCode.NO_SAVING:
            alike[code, reason].append(_existing(each, arrivals.get(each.node.name, ())))
    blockers = [
        {
            "code": code.value,
            "reason": reason,
            "nodes": sorted(node["node"] for node in nodes),
            "hourlyCost": _cost(nodes),
            "idleHourlyCost": round(sum(node["hourlyPrice"] * (1 - used_share(node)) for node in nodes), 6),
        }
        for (code, reason), nodes in alike.items()
    ]
    return sorted(blockers, key=lambda each: (-each["idleHourlyCost"], each["reason"]))


def used_share(node: Json) -> float:
    shares = (node["requested"][name] / room for name, room in node["allocatable"].items() if room)
    return float(min(max(shares, default=0), 1))


def _rules(found: Repacking) -> Iterator[Json]:
    """The workloads of which no two pods can share a node."""
    pods = [pod for each in found.nodes for pod in each.reschedulable_pods]
    counts, namespaces = Counter(pod.workload for pod in pods), found.nodes[0].snapshot.namespaces if pods else {}
    for workload, pod in {pod.workload: pod for pod in pods if counts[pod.workload] > 1}.items():
        apart = (term for term in pod.shape.anti_affinity if term.key == labels.HOSTNAME and not term.weight)
        if any(term.selector.matches(pod.namespace, pod.labels, namespaces) for term in apart):
            yield {"workload": workload, "rule": "podAntiAffinity", "nodes": counts[workload]}
        elif any(name.startswith(HOST_PORT_PREFIX) for name in pod.shape.requests):
            yield {"workload": workload, "rule": "hostPort", "nodes": counts[workload]}


def _notes(snapshot: Snapshot, nodes: list[Json]) -> Iterator[str]:
    if snapshot.catalog.illustrative:
        yield "Prices are illustrative, from a formula. For real ones, run joiner catalog and give --catalog."
    elif not snapshot.catalog.spot and any(each["capacityType"] == SPOT for each in nodes):
        yield "The catalogue has no spot prices, so spot nodes are shown at on-demand prices."
    if made_up := [pool.name for pool in snapshot.pools if pool.node_class.startswith("like ")]:
        yield (
            f"No NodePool covers the nodes of {', '.join(made_up)}, so their pods go to the NodePools that there are. "
            "Joiner does not remove such nodes; you would."
            if snapshot.unmanaged_pools
            else "There is no NodePool of Karpenter's, so each group of nodes is given one with its own taints, "
            "architecture, capacity type and zones, which may buy its own families and c, m and r types of "
            "generation 5 and later, up to the size of its largest node."
        )
    types = [node.labels.get(labels.INSTANCE_TYPE, "") for node in snapshot.nodes]
    if unpriced := [name for name in types if name not in snapshot.catalog.types]:
        lacking = ", ".join(sorted(set(filter(None, unpriced))))
        why = (
            f"the catalogue lacks {lacking}; give one from joiner catalog" if lacking else "they have no instance type"
        )
        yield f"{len(unpriced)} node(s) are left out, of {len(types)}, as {why}."
    if any(each["capacityType"] == "reserved" for each in nodes):
        yield "Reserved nodes count as paid for, and no reservation is used for new ones."


def _conditions(snapshot: Snapshot, found: Repacking) -> Iterator[str]:
    """What the figures rest on, that a reader might not want to."""
    leaving = [each for each in found.nodes if each not in found.staying]
    if unsized := sum(
        not {CPU, MEMORY} <= pod.shape.requests.keys() for each in leaving for pod in each.reschedulable_pods
    ):
        yield f"{unsized} moved pod(s) lack a CPU or memory request, and count as needing none. Set those first."
    homes = {each.node.name: each for each in leaving}
    to_spot = to_other_arch = 0
    for node, old in ((new, homes[pod.node]) for new in found.plan.launch for pod in new.pods if pod.node in homes):
        arch = snapshot.catalog.types[node.offerings[0].instance_type].arch
        to_spot += node.offerings[0].capacity_type == SPOT and not old.is_spot
        to_other_arch += old.node.labels.get(labels.ARCH, arch) != arch
    if to_spot:
        yield f"{to_spot} pod(s) move from on-demand to spot, as their pools allow it."
    if to_other_arch:
        yield f"{to_other_arch} pod(s) move to another architecture, as their pools allow it. Their images must too."
    if found.unbounded:
        yield f"The lower bound leaves out {found.unbounded} pod(s) that no new node could hold."


def _cost(nodes: list[Json]) -> float:
    return float(round(sum(each["hourlyPrice"] for each in nodes), 6))


def _dearest_first(node: Json) -> tuple[float, str]:
    return -node["hourlyPrice"], node["node"] or ""
