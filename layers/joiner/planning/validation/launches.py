"""Verifies a plan against its snapshot before anything acts on it.

It shares the model with the planner and nothing else: no arrays, masks or packing, only pods and labels.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from joiner.model.availability import OfferingAvailability
from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY, NODES, PODS, Resources, default_allocatable
from joiner.model.k8s.requirements import ANYWHERE, Terms, any_satisfied, satisfied
from joiner.model.plan import NewNode, Placement, Plan
from joiner.model.records.node_claims import limit_usage_of
from joiner.model.scenario import Scenario
from joiner.model.state_nodes import StateNode, total_requests
from joiner.planning.simulation.node_labels import PossibleLabels
from joiner.planning.simulation.topology_filter import check_topology


class PlanRejectedError(Exception):
    pass


def validate_launches(scenario: Scenario, plan: Plan) -> Plan:
    """For the plan's launches and placements. `removals.checked_moves` is for its moves."""
    if fault := next(_Checker(scenario).faults(plan), None):
        raise PlanRejectedError(fault)
    return plan


class _Checker:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._snapshot, self._forms = scenario, scenario.snapshot, PossibleLabels(scenario.snapshot)
        self._availability = OfferingAvailability(scenario.snapshot)
        self._choices: dict[tuple[object, ...], tuple[Resources, Resources] | str] = {}
        self._predictions: dict[tuple[object, ...], tuple[Resources, Resources] | str] = {}

    def faults(self, plan: Plan) -> Iterator[str]:
        yield from self._accounting(plan)
        charges: list[tuple[str, Resources]] = []
        for node in plan.launch:
            largest: Resources = {}
            charges.append((node.pool, largest))
            yield from self._new_node(node, largest)
        yield from self._limits(charges)
        slots = Counter(each.reservation for node in plan.launch for each in node.offerings if each.reservation)
        for name in slots:
            if slots[name] + self._scenario.slots_taken.count(name) > self._availability.free_slots.get(name, 0):
                yield f"the reservation {name} could be overdrawn"
        state_nodes = {state_node.name: state_node for state_node in self._scenario.state_nodes} if plan.place else {}
        for placement in plan.place:
            yield from self._placement(placement, state_nodes.get(placement.node))
        yield from (
            f"{pod.key} would break a rule over {rule.key}"
            for pod, rule in check_topology(self._scenario, plan).refused
        )

    def _accounting(self, plan: Plan) -> Iterator[str]:
        owed = [pod.key for pod in self._scenario.pods_to_schedule]
        planned = [stuck.pod.key for stuck in plan.unschedulable]
        planned += [pod.key for node in plan.launch for pod in node.pods]
        planned += [pod.key for placement in plan.place for pod in placement.pods]
        if not (len(owed) == len(planned) == len(distinct := set(planned)) == len(distinct.intersection(owed))):
            yield from (f"{key} is missing from the plan" for key in Counter(owed) - Counter(planned))
            yield from (f"{key} is planned twice, or needs no place" for key in Counter(planned) - Counter(owed))

    def _new_node(self, node: NewNode, largest: Resources) -> Iterator[str]:
        node_template = self._snapshot.node_templates.get(node.pool)
        status = self._snapshot.pool_statuses[node.pool]
        if node_template is None or not (node.pods or status.target_nodes) or not node.offerings:
            yield f"a node of pool {node.pool} has no such pool, no pods or no offerings"
            return
        if status.launch_blocker:
            yield f"pool {node.pool} may not launch: {status.launch_blocker.message}"
        pool, load = node_template.pool, total_requests(node.pods, self._snapshot.storage)
        if any(shape.unsupported or not shape.tolerates(pool.taints) for shape in {pod.shape for pod in node.pods}):
            yield f"a node of pool {node.pool} has a pod that cannot run in that pool"
        if (key := (node.pool, *node.chosen_labels.items(), id(node.offerings))) not in self._choices:
            self._choices[key] = self._worst_case(node)
        if isinstance(worst := self._choices[key], str):
            yield worst
            return
        largest.update(worst[1])
        yield from (f"{node.offerings[0]}: over-full in {name}" for name in _overflow(load, worst[0]))
        for terms in self._places(node.pods):
            for offering in (each for each in node.offerings if not any_satisfied(terms, self._forms.of(node, each))):
                yield f"{offering}: a pod's selector does not match, or its volume is elsewhere"
        for name, least in pool.min_values.items() if not node.offerings[0].reservation else ():
            is_a_choice = name in labels.DERIVED and name != labels.CAPACITY_TYPE
            if is_a_choice and len({self._forms.of(node, each).get(name) for each in node.offerings}) < least:
                yield f"a node of pool {node.pool} is offered fewer than minValues of {name}"

    def _worst_case(self, node: NewNode) -> tuple[Resources, Resources] | str:
        """The least room and the largest charge of any of its offerings."""
        found = []
        pool = (node.pool, *node.chosen_labels.items())
        for offering in node.offerings:
            if (prediction := self._predictions.get((pool, offering))) is None:
                prediction = self._predictions[pool, offering] = self._predict(node, offering)
            if isinstance(prediction, str):
                return f"{offering}: {prediction}"
            found.append(prediction)
        rooms, charges = zip(*found, strict=True)
        least = {name: min(each.get(name, default_allocatable(name)) for each in rooms) for name in set().union(*rooms)}
        return least, {name: max(each.get(name, 0) for each in charges) for name in set().union(*charges)}

    def _predict(self, node: NewNode, offering: Offering) -> tuple[Resources, Resources] | str:
        """The node's room for pods and its charge against limits; or why it cannot be launched."""
        snapshot, node_template = self._snapshot, self._snapshot.node_templates[node.pool]
        where = (offering.instance_type, offering.zone, offering.capacity_type)
        if (
            snapshot.catalog.price(*where) != offering.price
            or self._availability.refusal(node_template, offering) is not None
        ):
            return "not on offer at that price"
        kind, own = snapshot.catalog.types[offering.instance_type], self._forms.of(node, offering)
        if not (
            offering.zone in node_template.subnets
            and node_template.can_boot(kind)
            and satisfied(node_template.requirements, own)
        ):
            return f"pool {node.pool} does not allow it"
        daemons = [each.pod for each in snapshot.daemon_sets if each.runs_on(own, node_template.pool.taints)]
        room = self._less(node_template.schedulable_resources(kind), daemons)
        if min(room[CPU], room[MEMORY], room[PODS]) < 0:
            return "too small for the DaemonSets"
        return room, limit_usage_of(node_template.capacity(kind), offering.price)

    def _places(self, pods: Sequence[Pod]) -> set[Terms]:
        """A node for these pods must satisfy one term of each."""
        places = {shape.terms for shape in {pod.shape for pod in pods}}
        for volumes in (self._snapshot.storage.needs_of(pod) for pod in pods if pod.volume_claims):
            places |= {*volumes.places, *([()] if volumes.problem else [])}
        return places - {ANYWHERE}

    def _less(self, room: Resources, pods: Iterable[Pod]) -> Resources:
        load = total_requests(pods, self._snapshot.storage)
        return room | {name: room.get(name, default_allocatable(name)) - amount for name, amount in load.items()}

    def _limits(self, new: list[tuple[str, Resources]]) -> Iterator[str]:
        snapshot, old = self._snapshot, [each[:2] for each in self._scenario.usage_by_claim.values()]
        scopes: list[tuple[str | None, Resources]] = [(None, snapshot.cluster.limits)]
        for pool in snapshot.node_templates:
            status = snapshot.pool_statuses[pool]
            scopes.append((pool, status.limits))
            if status.target_nodes is not None:
                scopes.append((pool, {NODES: status.target_nodes}))
        for scope, limits in scopes:
            if any(scope in (None, pool) for pool, _ in new):
                for name, limit in limits.items():
                    if sum(charge.get(name, 0) for pool, charge in old + new if scope in (None, pool)) > limit:
                        yield f"the {name} limit of {scope or 'the cluster'} could be exceeded"

    def _placement(self, placement: Placement, state_node: StateNode | None) -> Iterator[str]:
        if state_node is None:
            yield f"{placement.node} is unknown or leaving"
            return
        load = total_requests(placement.pods, self._snapshot.storage)
        yield from (
            f"{state_node.name}: over-full in {name}"
            for name in _overflow(load, self._less(state_node.allocatable, state_node.pods))
        )
        held, others = placement.pods[: placement.held], placement.pods[placement.held :]
        if Counter(pod.shape for pod in held) - state_node.held:
            yield f"{state_node.name} was not bought for these pods"
        is_welcome = all(
            not shape.unsupported and shape.tolerates(state_node.taints) for shape in {pod.shape for pod in others}
        )
        if others and not (
            state_node.is_open and is_welcome and all(any_satisfied(t, state_node.labels) for t in self._places(others))
        ):
            yield f"{state_node.name}: its labels or taints keep a pod off it"


def _overflow(load: Resources, room: Resources) -> list[str]:
    return [name for name, amount in load.items() if amount > room.get(name, default_allocatable(name))]
