"""Verifies a plan against its snapshot before anything acts on it.

It shares the model with the planner and nothing else: no arrays, masks or packing, only pods and labels.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from joiner.model import labels
from joiner.model.blueprint import ONCE_READY
from joiner.model.catalog import Offering
from joiner.model.claims import ClaimPhase, charge_of, offering_id
from joiner.model.plan import NewNode, Placement, Plan
from joiner.model.pods import Pod, Shape
from joiner.model.quantities import CPU, HOST_PORT_PREFIX, MEMORY, PODS, Resources, add
from joiner.model.requirements import satisfied
from joiner.model.snapshot import Snapshot


class PlanRejectedError(Exception):
    pass


def checked(snapshot: Snapshot, plan: Plan) -> Plan:
    if fault := next(_Checker(snapshot).faults(plan), None):
        raise PlanRejectedError(fault)
    return plan


class _Checker:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._nodes = {node.name: node for node in snapshot.nodes}
        self._claims = {claim.id: claim for claim in snapshot.state.claims}
        self._claims_by_instance = {claim.instance_id: claim for claim in snapshot.state.claims if claim.instance_id}
        self._predictions: dict[tuple[object, ...], tuple[dict[str, str], Resources, Resources] | str] = {}

    def faults(self, plan: Plan) -> Iterator[str]:
        yield from self._accounting(plan)
        charges: list[tuple[str, Resources]] = []
        for node in plan.launch:
            largest: Resources = {}
            charges.append((node.pool, largest))
            yield from self._new_node(node, largest)
        yield from self._limits(charges)
        for placement in plan.place:
            yield from self._placement(placement)
        yield from self._removals(plan)

    def _accounting(self, plan: Plan) -> Iterator[str]:
        leaving = {name for name, node in self._nodes.items() if node.instance_id in self._snapshot.leaving}
        pods = self._snapshot.pods
        owed = Counter(p.key for p in pods if p.needs_node or (p.node in leaving and p.returns_after_eviction))
        planned = Counter(stuck.pod.key for stuck in plan.unschedulable)
        planned.update(pod.key for node in plan.launch for pod in node.pods)
        planned.update(pod.key for placement in plan.place for pod in placement.pods)
        yield from (f"{key} is missing from the plan" for key in owed - planned)
        yield from (f"{key} is planned twice, or needs no place" for key in planned - owed)

    def _new_node(self, node: NewNode, largest: Resources) -> Iterator[str]:
        if node.pool not in self._snapshot.blueprints or not node.pods or not node.offerings:
            yield f"a node of pool {node.pool} has no such pool, no pods or no offerings"
            return
        shapes, load = {pod.shape for pod in node.pods}, _load(node.pods)
        if any(s.unsupported or not s.tolerates(self._snapshot.blueprints[node.pool].pool.taints) for s in shapes):
            yield f"a node of pool {node.pool} has a pod that cannot run in that pool"
        selective = {shape.terms: shape for shape in shapes if shape.terms != ((),)}.values()
        for offering in node.offerings:
            prediction = self._predict(node, offering)
            if isinstance(prediction, str):
                yield f"{offering}: {prediction}"
                continue
            own, room, charge = prediction
            if not all(shape.selects(own) for shape in selective):
                yield f"{offering}: a pod's selector does not match"
            yield from (f"{offering}: over-full in {name}" for name in _overflow(load, room))
            largest.update({name: amount for name, amount in charge.items() if amount > largest.get(name, 0)})

    def _predict(self, node: NewNode, offering: Offering) -> tuple[dict[str, str], Resources, Resources] | str:
        """The node's labels, its room for pods and its charge against limits; or why it cannot be launched."""
        key = (node.pool, *node.chosen_labels.items(), offering)
        if key not in self._predictions:
            self._predictions[key] = self._work_out(node, offering)
        return self._predictions[key]

    def _work_out(self, node: NewNode, offering: Offering) -> tuple[dict[str, str], Resources, Resources] | str:
        snapshot, blueprint = self._snapshot, self._snapshot.blueprints[node.pool]
        where = (offering.instance_type, offering.zone, offering.capacity_type)
        if snapshot.catalog.price(*where) != offering.price or offering_id(*where) in snapshot.barred:
            return "not on offer at that price"
        kind = snapshot.catalog.types[offering.instance_type]
        own = blueprint.node_labels(node.chosen_labels, kind, offering.zone, offering.capacity_type)
        own |= ONCE_READY | {labels.HOSTNAME: "(unknown)", labels.NODE_NAME_FIELD: "(unknown)"}
        has_subnet = any(subnet.zone == offering.zone for subnet in blueprint.resolved.subnets)
        if not (has_subnet and blueprint.can_boot(kind) and satisfied(blueprint.requirements, own)):
            return f"pool {node.pool} does not allow it"
        room = blueprint.allocatable(kind)
        for daemon_set in snapshot.daemon_sets:
            if daemon_set.shape.tolerates(blueprint.pool.taints) and daemon_set.shape.selects(own):
                add(room, daemon_set.shape.needs, -1)
        if min(room[CPU], room[MEMORY], room[PODS]) < 0:
            return "too small for the DaemonSets"
        return own, room, charge_of(blueprint.capacity(kind), offering.price)

    def _limits(self, new: list[tuple[str, Resources]]) -> Iterator[str]:
        snapshot = self._snapshot
        old = [
            (claim.pool, claim.charge) for claim in self._claims.values() if claim.instance_id not in snapshot.leaving
        ]
        scopes: list[tuple[str | None, Resources]] = [(None, snapshot.cluster.limits)]
        scopes += [*snapshot.cluster.pool_limits.items(), *((pool.name, pool.limits) for pool in snapshot.pools)]
        for scope, limits in scopes:
            if any(scope in (None, pool) for pool, _ in new):
                for name, limit in limits.items():
                    if sum(charge.get(name, 0) for pool, charge in old + new if scope in (None, pool)) > limit:
                        yield f"the {name} limit of {scope or 'the cluster'} could be exceeded"

    def _placement(self, placement: Placement) -> Iterator[str]:
        node = self._nodes.get(placement.node)
        claim = self._claims_by_instance.get(node.instance_id) if node else self._claims.get(placement.node)
        instance = node or claim
        if instance is None or instance.instance_id in self._snapshot.leaving:
            yield f"{placement.node} is unknown or leaving"
            return
        own, taints, room = dict(node.labels if node else {}), node.taints if node else (), dict[str, int]()
        if claim and claim.phase is not ClaimPhase.READY:
            own, taints, room = claim.labels | ONCE_READY | own, claim.taints, dict(claim.allocatable)
        own[labels.NODE_NAME_FIELD] = placement.node
        room |= {name: amount for name, amount in (node.allocatable if node else {}).items() if amount}
        add(room, _load(pod for pod in self._snapshot.pods_on(node) if not pod.finished), -1)
        yield from (f"{placement.node}: over-full in {name}" for name in _overflow(_load(placement.pods), room))
        bought_for: dict[Shape, int] = dict(claim.held_shapes(self._snapshot.now)) if claim else {}
        for shape in {pod.shape for pod in placement.pods} - bought_for.keys():
            if shape.unsupported or not (shape.tolerates(taints) and shape.selects(own)):
                yield f"{placement.node}: its labels or taints keep a pod off it"

    def _removals(self, plan: Plan) -> Iterator[str]:
        receiving = {placement.node for placement in plan.place}
        for removal in plan.remove:
            node, claim = self._nodes.get(removal.node), self._claims.get(removal.claim)
            if node is None or claim is None or claim.instance_id != node.instance_id:
                yield f"{removal.node} is not Joiner's to remove"
            elif node.do_not_disrupt or node.name in receiving:
                yield f"{removal.node} is protected, or is about to receive pods"
            elif any(pod.holds_node(self._snapshot.now) for pod in self._snapshot.pods_on(node)):
                yield f"{removal.node} is not empty"


def _load(pods: Iterable[Pod]) -> Resources:
    load: Resources = {}
    for shape, count in Counter(pod.shape for pod in pods).items():
        add(load, shape.needs, count)
    return load


def _overflow(load: Resources, room: Resources) -> list[str]:
    return [name for name, amount in load.items() if amount > room.get(name, 0) + name.startswith(HOST_PORT_PREFIX)]
