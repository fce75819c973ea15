"""Validates a plan's launches and placements against its snapshot, before anything acts on them.

The fit rules are written a second time here on purpose, pod by pod and without arrays, so that a fault in the
planner's masks or packing cannot hide itself. Only the topology check is the one that the planner runs too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from joiner.model.availability import OfferingAvailability
from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY, NODES, PODS, Resources, default_allocatable
from joiner.model.k8s.requirements import ANYWHERE, Terms, any_satisfied, satisfied
from joiner.model.k8s.taints import Taint
from joiner.model.plan import NewNode, Placement, Plan
from joiner.model.records.node_claims import limit_usage_of
from joiner.model.scenario import LimitUsage, Scenario
from joiner.model.state_nodes import StateNode, total_requests
from joiner.planning.simulation.node_labels import PossibleLabels
from joiner.planning.simulation.topology_check import check_topology

_NO_NODE: Terms = ()  # node affinity with no term, which nothing satisfies


class PlanRejectedError(Exception):
    """A plan breaks a rule, which is a bug in the planner."""


class _Prediction(NamedTuple):
    """What a new node will be like, with one offering or in the worst case of several."""

    free: Resources  # allocatable, less the DaemonSets' requests
    limit_usage: Resources


class Fault(NamedTuple):
    """A broken rule, and what has to leave the plan to mend it."""

    message: str
    pod_keys: Sequence[str] = ()
    nodes: Sequence[NewNode] = ()  # each leaves with all its pods


def validate_launches(scenario: Scenario, plan: Plan) -> Plan:
    """Returns the plan if its launches and placements are sound, and raises PlanRejectedError if they are not."""
    if faults := find_faults(scenario, plan):
        raise PlanRejectedError(faults[0].message)
    return plan


def find_faults(scenario: Scenario, plan: Plan) -> list[Fault]:
    """Returns some of the plan's faults, or none if its launches and placements are sound."""
    return _Validator(scenario).faults(plan)


class _Validator:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._snapshot = scenario.snapshot
        self._possible_labels = PossibleLabels(scenario.snapshot)
        self._availability = OfferingAvailability(scenario.snapshot)
        # A large plan has thousands of alike nodes, so predictions are cached. A string is a fault.
        self._worst_cases: dict[tuple[object, ...], _Prediction | str] = {}
        self._predictions: dict[tuple[object, ...], _Prediction | str] = {}
        self._schedulable: dict[tuple[str, str], Resources] = {}  # by pool and instance type

    def faults(self, plan: Plan) -> list[Fault]:
        """Returns the faults of the first check that finds any. Each check relies on those before it."""
        checks = (
            self._accounting_faults,
            self._new_node_faults,
            self._limit_faults,
            self._reservation_faults,
            self._placement_faults,
            self._topology_faults,
        )
        for check in checks:
            if faults := list(check(plan)):
                return faults
        return []

    def _accounting_faults(self, plan: Plan) -> Iterator[Fault]:
        """Checks that each pod to schedule is in the plan exactly once, and that no other pod is."""
        expected = [pod.key for pod in self._scenario.pods_to_schedule]
        planned = [unschedulable.pod.key for unschedulable in plan.unschedulable]
        planned += [pod.key for node in plan.launch for pod in node.pods]
        planned += [pod.key for placement in plan.place for pod in placement.pods]
        distinct = set(planned)
        if len(planned) == len(expected) and len(distinct) == len(planned) and distinct == set(expected):
            return
        for key in Counter(expected) - Counter(planned):
            yield Fault(f"{key} is missing from the plan", [key])
        for key in Counter(planned) - Counter(expected):
            yield Fault(f"{key} is planned twice, or needs no place", [key])

    def _new_node_faults(self, plan: Plan) -> Iterator[Fault]:
        for node in plan.launch:
            worst_case = self._pool_problem(node) or self._worst_case(node)
            if isinstance(worst_case, str):
                yield Fault(worst_case, nodes=[node])
                continue
            yield from self._fit_faults(node, worst_case.free)
            yield from self._min_values_faults(node)

    def _pool_problem(self, node: NewNode) -> str | None:
        status = self._snapshot.pool_statuses[node.pool]
        is_wanted = node.pods or status.target_nodes
        if node.pool not in self._snapshot.node_templates or not is_wanted or not node.offerings:
            return f"a node of pool {node.pool} has no such pool, no pods or no offerings"
        if status.launch_blocker:
            return f"pool {node.pool} may not launch: {status.launch_blocker.message}"
        if not all(map(labels.is_valid_value, node.chosen_labels.values())):
            return f"a node of pool {node.pool} has a label that is not valid"
        return None

    def _fit_faults(self, node: NewNode, free: Resources) -> Iterator[Fault]:
        if keys := _not_tolerating(node.pods, self._snapshot.node_templates[node.pool].pool.taints):
            yield Fault(f"a node of pool {node.pool} has a pod that cannot run in that pool", keys)
        for resource in self._overcommitted(node.pods, free):
            yield Fault(f"{node.offerings[0]}: over-full in {resource}", self._largest_users(node.pods, resource))
        for terms in self._node_affinities(node.pods):
            for offering in node.offerings:
                if not any_satisfied(terms, self._possible_labels.of(node, offering)):
                    message = f"{offering}: a pod's selector does not match, or its volume is elsewhere"
                    yield Fault(message, self._requiring(node.pods, terms))
                    break

    def _min_values_faults(self, node: NewNode) -> Iterator[Fault]:
        if node.offerings[0].reservation or self._snapshot.cluster.relaxes_min_values:
            return
        for key, least in self._snapshot.node_templates[node.pool].pool.min_values.items():
            if key not in labels.DERIVED or key == labels.CAPACITY_TYPE:  # a launch has only one value of these
                continue
            values = {self._possible_labels.of(node, offering).get(key) for offering in node.offerings}
            if len(values) < least:
                yield Fault(f"a node of pool {node.pool} is offered fewer than minValues of {key}", nodes=[node])

    def _limit_faults(self, plan: Plan) -> Iterator[Fault]:
        """Checks the limits of the cluster and of each pool, where the plan launches a node under them."""
        if not plan.launch:
            return
        launched = list(self._scenario.usage_by_claim.values())
        yield from self._exceeded("the cluster", self._snapshot.cluster.limits, launched, plan.launch)
        for pool in dict.fromkeys(node.pool for node in plan.launch):
            status = self._snapshot.pool_statuses[pool]
            pool_usage = self._scenario.usage_in_pool(pool)
            new_nodes = [node for node in plan.launch if node.pool == pool]
            yield from self._exceeded(pool, status.limits, pool_usage, new_nodes)
            if status.target_nodes is not None:
                yield from self._exceeded(pool, {NODES: status.target_nodes}, pool_usage, new_nodes)

    def _exceeded(
        self, scope: str, limits: Resources, launched: list[LimitUsage], new_nodes: Sequence[NewNode]
    ) -> Iterator[Fault]:
        """Yields a fault for each limit that the new nodes pass, with the nodes from the first that passes it."""
        for resource, limit in limits.items():
            used = sum(node.limit_usage.get(resource, 0) for node in launched)
            for index, node in enumerate(new_nodes):
                worst_case = self._worst_case(node)
                assert isinstance(worst_case, _Prediction)
                used += worst_case.limit_usage.get(resource, 0)
                if used > limit:
                    yield Fault(f"the {resource} limit of {scope} could be exceeded", nodes=new_nodes[index:])
                    break

    def _reservation_faults(self, plan: Plan) -> Iterator[Fault]:
        taken = Counter(self._scenario.reservation_slots_taken)
        for node in plan.launch:
            for reservation in (offering.reservation for offering in node.offerings if offering.reservation):
                taken[reservation] += 1
                if taken[reservation] > self._availability.free_reservation_slots.get(reservation, 0):
                    yield Fault(f"the reservation {reservation} could be overdrawn", nodes=[node])

    def _placement_faults(self, plan: Plan) -> Iterator[Fault]:
        existing = {node.name: node for node in self._scenario.state_nodes} if plan.place else {}
        for placement in plan.place:
            if node := existing.get(placement.node):
                yield from self._existing_node_faults(placement, node)
            else:
                yield Fault(f"{placement.node} is unknown or leaving", _keys(placement.pods))

    def _existing_node_faults(self, placement: Placement, node: StateNode) -> Iterator[Fault]:
        for resource in self._overcommitted(placement.pods, self._minus_requests(node.allocatable, node.pods)):
            yield Fault(f"{node.name}: over-full in {resource}", self._largest_users(placement.pods, resource))

        launched_for = placement.pods[: placement.nominated_count]
        if surplus := Counter(pod.shape for pod in launched_for) - node.outstanding_shapes:
            keys = _keys(pod for pod in launched_for if pod.shape in surplus)
            yield Fault(f"{node.name} was not launched for these pods", keys)

        others = placement.pods[placement.nominated_count :]
        kept_off = _not_tolerating(others, node.taints) if node.accepts_other_pods else _keys(others)
        for terms in self._node_affinities(others):
            if not any_satisfied(terms, node.labels):
                kept_off += self._requiring(others, terms)
        if kept_off:
            yield Fault(f"{node.name}: its labels or taints keep a pod off it", kept_off)

    def _topology_faults(self, plan: Plan) -> Iterator[Fault]:
        for refused in check_topology(self._scenario, plan).refused:
            yield Fault(f"{refused.pod.key} would break a rule over {refused.rule.key}", [refused.pod.key])

    def _requiring(self, pods: Iterable[Pod], terms: Terms) -> list[str]:
        """Returns the keys of the pods that have this node affinity, themselves or through a volume."""
        return _keys(pod for pod in pods if terms in self._node_affinities([pod]))

    def _largest_users(self, pods: Sequence[Pod], resource: str) -> list[str]:
        """Returns the keys of the pods that request the most of the resource."""
        amounts = {pod.key: total_requests([pod], self._snapshot.storage).get(resource, 0) for pod in pods}
        most = max(amounts.values())
        return [key for key, amount in amounts.items() if amount == most]

    def _worst_case(self, node: NewNode) -> _Prediction | str:
        """Returns the least free resources and the most limit usage of any of the node's offerings, or a fault."""
        key = (node.pool, *node.chosen_labels.items(), id(node.offerings))
        if key not in self._worst_cases:
            self._worst_cases[key] = self._worst_of_offerings(node)
        return self._worst_cases[key]

    def _worst_of_offerings(self, node: NewNode) -> _Prediction | str:
        frees, usages = [], []
        for offering in node.offerings:
            key = (node.pool, *node.chosen_labels.items(), offering)
            prediction = self._predictions.get(key)
            if prediction is None:
                prediction = self._predictions[key] = self._predict(node, offering)
            if isinstance(prediction, str):
                return f"{offering}: {prediction}"
            frees.append(prediction.free)
            usages.append(prediction.limit_usage)
        least_free = {
            resource: min(free.get(resource, default_allocatable(resource)) for free in frees)
            for resource in set().union(*frees)
        }
        most_usage = {resource: max(usage.get(resource, 0) for usage in usages) for resource in set().union(*usages)}
        return _Prediction(least_free, most_usage)

    def _predict(self, node: NewNode, offering: Offering) -> _Prediction | str:
        """Returns what the node will be like if EC2 picks this offering, or why the offering cannot be launched."""
        snapshot = self._snapshot
        node_template = snapshot.node_templates[node.pool]
        price = snapshot.catalog.price(offering.instance_type, offering.zone, offering.capacity_type)
        if price != offering.price or self._availability.why_unavailable(node_template, offering):
            return "not on offer at that price"

        instance_type = snapshot.catalog.types[offering.instance_type]
        node_labels = self._possible_labels.of(node, offering)
        can_launch = offering.zone in node_template.subnets and node_template.can_boot(instance_type)
        is_allowed = satisfied(node_template.requirements, node_labels) and not node_template.is_too_slow(instance_type)
        if not (can_launch and is_allowed):
            return f"pool {node.pool} does not allow it"

        taints = node_template.pool.taints
        daemon_pods = [daemon_set.pod for daemon_set in snapshot.daemon_sets if daemon_set.runs_on(node_labels, taints)]
        key = (node.pool, instance_type.name)
        if key not in self._schedulable:
            self._schedulable[key] = node_template.schedulable_resources(instance_type)
        free = self._minus_requests(self._schedulable[key], daemon_pods)
        if min(free[CPU], free[MEMORY], free[PODS]) < 0:
            return "too small for the DaemonSets"
        return _Prediction(free, limit_usage_of(node_template.capacity(instance_type), offering.price))

    def _node_affinities(self, pods: Sequence[Pod]) -> set[Terms]:
        """Returns the node affinities of the pods and of their volumes. Their node has to satisfy every one."""
        affinities = {shape.node_affinity for shape in {pod.shape for pod in pods}}
        for pod in pods:
            if pod.volume_claims:
                volumes = self._snapshot.storage.requirements_of(pod)
                affinities.update(volumes.node_affinities)
                if volumes.problem:
                    affinities.add(_NO_NODE)
        return affinities - {ANYWHERE}

    def _minus_requests(self, allocatable: Resources, pods: Iterable[Pod]) -> Resources:
        free = dict(allocatable)
        for resource, amount in total_requests(pods, self._snapshot.storage).items():
            free[resource] = free.get(resource, default_allocatable(resource)) - amount
        return free

    def _overcommitted(self, pods: Iterable[Pod], free: Resources) -> list[str]:
        """Returns the resources of which the pods request more than is free."""
        requested = total_requests(pods, self._snapshot.storage)
        return [name for name, amount in requested.items() if amount > free.get(name, default_allocatable(name))]


def _not_tolerating(pods: Sequence[Pod], taints: tuple[Taint, ...]) -> list[str]:
    """Returns the keys of the pods that the taints keep off, or that have a constraint which Joiner does not model."""
    shapes = {shape for shape in {pod.shape for pod in pods} if shape.unsupported or not shape.tolerates(taints)}
    return _keys(pod for pod in pods if pod.shape in shapes) if shapes else []


def _keys(pods: Iterable[Pod]) -> list[str]:
    return [pod.key for pod in pods]
