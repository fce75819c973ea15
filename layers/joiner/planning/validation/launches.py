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
    """A plan breaks a rule, which is a bug in the planner. The invocation fails, and nothing acts on the plan."""


class _Prediction(NamedTuple):
    """What a new node will be like, with one offering or in the worst case of several."""

    free: Resources  # allocatable, less the DaemonSets' requests
    limit_usage: Resources


def validate_launches(scenario: Scenario, plan: Plan) -> Plan:
    """Returns the plan if its launches and placements are sound, and raises PlanRejectedError if they are not."""
    if fault := next(_Validator(scenario).faults(plan), None):
        raise PlanRejectedError(fault)
    return plan


class _Validator:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._snapshot = scenario.snapshot
        self._possible_labels = PossibleLabels(scenario.snapshot)
        self._availability = OfferingAvailability(scenario.snapshot)
        # A large plan has thousands of alike nodes, so predictions are cached. A string is a fault.
        self._worst_cases: dict[tuple[object, ...], _Prediction | str] = {}
        self._predictions: dict[tuple[object, ...], _Prediction | str] = {}

    def faults(self, plan: Plan) -> Iterator[str]:
        """Yields what is wrong with the plan. Only the first fault is meaningful, as later checks rely on earlier."""
        yield from self._accounting_faults(plan)
        new_usage = []
        for node in plan.launch:
            yield from self._pool_faults(node)
            worst_case = self._worst_case(node)
            if isinstance(worst_case, str):
                yield worst_case
                continue
            yield from self._fit_faults(node, worst_case.free)
            yield from self._min_values_faults(node)
            new_usage.append(LimitUsage(node.pool, worst_case.limit_usage, node.offerings[0]))
        yield from self._limit_faults(new_usage)
        yield from self._reservation_faults(plan)

        existing = {node.name: node for node in self._scenario.state_nodes} if plan.place else {}
        for placement in plan.place:
            yield from self._placement_faults(placement, existing.get(placement.node))
        for refused in check_topology(self._scenario, plan).refused:
            yield f"{refused.pod.key} would break a rule over {refused.rule.key}"

    def _accounting_faults(self, plan: Plan) -> Iterator[str]:
        """Checks that each pod to schedule is in the plan exactly once, and that no other pod is."""
        expected = [pod.key for pod in self._scenario.pods_to_schedule]
        planned = [unschedulable.pod.key for unschedulable in plan.unschedulable]
        planned += [pod.key for node in plan.launch for pod in node.pods]
        planned += [pod.key for placement in plan.place for pod in placement.pods]
        distinct = set(planned)
        if len(planned) == len(expected) and len(distinct) == len(planned) and distinct == set(expected):
            return
        for key in Counter(expected) - Counter(planned):
            yield f"{key} is missing from the plan"
        for key in Counter(planned) - Counter(expected):
            yield f"{key} is planned twice, or needs no place"

    def _pool_faults(self, node: NewNode) -> Iterator[str]:
        node_template = self._snapshot.node_templates.get(node.pool)
        status = self._snapshot.pool_statuses[node.pool]
        if node_template is None or not (node.pods or status.target_nodes) or not node.offerings:
            yield f"a node of pool {node.pool} has no such pool, no pods or no offerings"
        elif status.launch_blocker:
            yield f"pool {node.pool} may not launch: {status.launch_blocker.message}"
        elif not _all_tolerate(node.pods, node_template.pool.taints):
            yield f"a node of pool {node.pool} has a pod that cannot run in that pool"

    def _fit_faults(self, node: NewNode, free: Resources) -> Iterator[str]:
        for resource in self._overcommitted(node.pods, free):
            yield f"{node.offerings[0]}: over-full in {resource}"
        for terms in self._node_affinities(node.pods):
            for offering in node.offerings:
                if not any_satisfied(terms, self._possible_labels.of(node, offering)):
                    yield f"{offering}: a pod's selector does not match, or its volume is elsewhere"

    def _min_values_faults(self, node: NewNode) -> Iterator[str]:
        if node.offerings[0].reservation:
            return
        for key, least in self._snapshot.node_templates[node.pool].pool.min_values.items():
            if key not in labels.DERIVED or key == labels.CAPACITY_TYPE:  # a launch has only one value of these
                continue
            values = {self._possible_labels.of(node, offering).get(key) for offering in node.offerings}
            if len(values) < least:
                yield f"a node of pool {node.pool} is offered fewer than minValues of {key}"

    def _limit_faults(self, new_usage: list[LimitUsage]) -> Iterator[str]:
        """Checks the limits of the cluster and of each pool, where the plan launches a node under them."""
        if not new_usage:
            return
        usage = [*self._scenario.usage_by_claim.values(), *new_usage]
        yield from _exceeded("the cluster", self._snapshot.cluster.limits, usage)
        for pool in dict.fromkeys(node.pool for node in new_usage):
            status = self._snapshot.pool_statuses[pool]
            pool_usage = [node for node in usage if node.pool == pool]
            yield from _exceeded(pool, status.limits, pool_usage)
            if status.target_nodes is not None:
                yield from _exceeded(pool, {NODES: status.target_nodes}, pool_usage)

    def _reservation_faults(self, plan: Plan) -> Iterator[str]:
        offered = (offering for node in plan.launch for offering in node.offerings)
        slots = Counter(offering.reservation for offering in offered if offering.reservation)
        for reservation, wanted in slots.items():
            taken = self._scenario.reservation_slots_taken.count(reservation)
            if wanted + taken > self._availability.free_reservation_slots.get(reservation, 0):
                yield f"the reservation {reservation} could be overdrawn"

    def _placement_faults(self, placement: Placement, node: StateNode | None) -> Iterator[str]:
        if node is None:
            yield f"{placement.node} is unknown or leaving"
            return
        for resource in self._overcommitted(placement.pods, self._minus_requests(node.allocatable, node.pods)):
            yield f"{node.name}: over-full in {resource}"

        launched_for = placement.pods[: placement.nominated_count]
        if Counter(pod.shape for pod in launched_for) - node.outstanding_shapes:
            yield f"{node.name} was not launched for these pods"
        if others := placement.pods[placement.nominated_count :]:
            is_selected = all(any_satisfied(terms, node.labels) for terms in self._node_affinities(others))
            if not (node.accepts_other_pods and is_selected and _all_tolerate(others, node.taints)):
                yield f"{node.name}: its labels or taints keep a pod off it"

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
        if not (can_launch and satisfied(node_template.requirements, node_labels)):
            return f"pool {node.pool} does not allow it"

        taints = node_template.pool.taints
        daemon_pods = [daemon_set.pod for daemon_set in snapshot.daemon_sets if daemon_set.runs_on(node_labels, taints)]
        free = self._minus_requests(node_template.schedulable_resources(instance_type), daemon_pods)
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


def _all_tolerate(pods: Iterable[Pod], taints: tuple[Taint, ...]) -> bool:
    """Whether every pod tolerates the taints. A pod with a constraint that Joiner does not model never passes."""
    return all(not shape.unsupported and shape.tolerates(taints) for shape in {pod.shape for pod in pods})


def _exceeded(scope: str, limits: Resources, nodes: list[LimitUsage]) -> Iterator[str]:
    for resource, limit in limits.items():
        if sum(node.limit_usage.get(resource, 0) for node in nodes) > limit:
            yield f"the {resource} limit of {scope} could be exceeded"
