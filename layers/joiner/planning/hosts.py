"""Placing pods on capacity that is already paid for: nodes, and claims whose nodes are on the way."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from joiner.model import labels
from joiner.model.blueprint import ONCE_READY
from joiner.model.claims import Claim, ClaimPhase
from joiner.model.nodes import Node
from joiner.model.plan import Placement
from joiner.model.pods import Pod, Shape
from joiner.model.quantities import Resources, add
from joiner.model.snapshot import Snapshot
from joiner.model.taints import BOOTING, Taint
from joiner.planning.demand import Demand
from joiner.planning.label_index import LabelIndex
from joiner.planning.packing.problem import Ints, Mask, copies


@dataclass(frozen=True)
class Host:
    name: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: Resources
    pods: list[Pod]
    held: Counter[Shape]  # what it was bought for and has not yet received
    is_open: bool  # to pods other than those


def hosts_of(snapshot: Snapshot) -> list[Host]:
    """Running nodes first, as the scheduler will reach them first."""
    claims = {claim.instance_id: claim for claim in snapshot.state.claims if claim.phase is ClaimPhase.READY}
    coming = [claim for claim in snapshot.state.claims if claim.phase is not ClaimPhase.READY]
    skipped = {claim.instance_id for claim in coming if claim.instance_id} | snapshot.leaving.keys()
    running = [
        _running(snapshot, node, claims.get(node.instance_id))
        for node in sorted(snapshot.nodes, key=lambda node: node.name)
        if node.instance_id not in skipped and not node.deleting
    ]
    coming = sorted((claim for claim in coming if claim.instance_id not in snapshot.leaving), key=lambda c: c.id)
    return running + [_coming(snapshot, claim) for claim in coming]


def outstanding_shapes(claim: Claim, pods: list[Pod], now: float) -> Counter[Shape]:
    held = Counter(dict(claim.held_shapes(now)))
    return held - Counter(pod.shape for pod in pods) if held else held


def fill_hosts(snapshot: Snapshot, demand: Demand) -> tuple[Placement, ...]:
    """Takes from `demand` what the claims were bought for, then whatever else fits."""
    hosts = hosts_of(snapshot)
    matcher = _Matcher(hosts)
    free = _free_room(snapshot, hosts, matcher, demand)
    placed: dict[int, list[Pod]] = defaultdict(list)

    def place(host: int, shape: int, count: int) -> None:
        free[host] -= count * demand.size[shape]
        placed[host] += demand.take(shape, count)

    for index, host in enumerate(hosts):
        for held, count in host.held.items():
            shape = demand.position.get(held)
            if shape is not None and (n := min(count, demand.count[shape], copies(free[index], demand.size[shape]))):
                place(index, shape, int(n))

    is_open = np.array([host.is_open for host in hosts], dtype=bool)
    for shape in map(int, np.flatnonzero(demand.count)):
        space = copies(free, demand.size[shape]) * is_open * matcher.accepting(demand.shapes[shape])
        taken = np.diff(np.minimum(space.cumsum(), demand.count[shape]), prepend=0)
        for index in map(int, np.flatnonzero(taken)):
            place(index, shape, int(taken[index]))
    return tuple(Placement(hosts[index].name, tuple(pods)) for index, pods in sorted(placed.items()))


def _running(snapshot: Snapshot, node: Node, claim: Claim | None) -> Host:
    pods = [pod for pod in snapshot.pods_on(node) if not pod.finished]
    held = outstanding_shapes(claim, pods, snapshot.now) if claim else Counter()
    own = node.labels | {labels.NODE_NAME_FIELD: node.name}
    return Host(node.name, own, node.taints, node.allocatable, pods, held, node.ready)


def _coming(snapshot: Snapshot, claim: Claim) -> Host:
    """As the node will be once it is ready. Until EC2 has chosen, its labels are unknown, so it is not open."""
    node = snapshot.node_of(claim)
    own, taints, allocatable = claim.labels | ONCE_READY, claim.taints, claim.allocatable
    if node:
        passing = BOOTING | {taint.key for taint in claim.startup_taints}
        own = own | node.labels | {labels.NODE_NAME_FIELD: node.name}
        taints = (*taints, *(taint for taint in node.taints if taint.key not in passing))
        # A device plugin advertises its resource only some time after the node registers.
        allocatable = allocatable | {name: amount for name, amount in node.allocatable.items() if amount}
    pods = [pod for pod in snapshot.pods_on(node) if not pod.finished]
    held = outstanding_shapes(claim, pods, snapshot.now)
    return Host(node.name if node else claim.id, own, taints, allocatable, pods, held, claim.offering is not None)


class _Matcher:
    def __init__(self, hosts: list[Host]) -> None:
        self._labels = LabelIndex(len(hosts), ([host.labels for host in hosts], np.arange(len(hosts))))
        self._taint_sets: dict[tuple[Taint, ...], int] = {}
        codes = [self._taint_sets.setdefault(host.taints, len(self._taint_sets)) for host in hosts]
        self._taint_codes = np.array(codes, dtype=np.int64)

    def accepting(self, shape: Shape) -> Mask:
        tolerated = np.array([shape.tolerates(taints) for taints in self._taint_sets], dtype=bool)
        accepted: Mask = tolerated[self._taint_codes] & self._labels.satisfying_any(shape.terms)
        return accepted


def _free_room(snapshot: Snapshot, hosts: list[Host], matcher: _Matcher, demand: Demand) -> Ints:
    used: list[Resources] = []
    running_on = defaultdict(list)
    for index, host in enumerate(hosts):
        used.append({})
        for shape, count in Counter(pod.shape for pod in host.pods).items():
            add(used[-1], shape.needs, count)
        for pod in host.pods:
            if pod.owner_kind == "DaemonSet":
                running_on[pod.namespace, pod.owner_name].append(index)
    free = demand.matrix(host.allocatable for host in hosts) + demand.ports - demand.matrix(used)
    for daemon_set in snapshot.daemon_sets:
        still_to_come = matcher.accepting(daemon_set.shape)
        still_to_come[running_on[daemon_set.namespace, daemon_set.name]] = False
        free[still_to_come] -= demand.matrix([daemon_set.shape.needs])[0]
    return free
