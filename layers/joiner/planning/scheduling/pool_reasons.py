"""Explaining why one pool launches no node for a pod: its labels, its types' room, EC2's capacity or its limits."""

from collections import Counter
from collections.abc import Collection, Hashable

import numpy as np

from joiner.model.availability import PROBATION_MESSAGE, UnavailableCause
from joiner.model.ec2.cpu_speed import cpu_speed
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import (
    CPU,
    DEVICE_USE_PREFIX,
    DEVICES_PREFIX,
    EPHEMERAL_STORAGE,
    HOST_PORT_PREFIX,
    HUGE_PAGES_PREFIX,
    MEMORY,
    NODES,
    POD_ENI,
    PODS,
    Resources,
    describe,
    in_words,
)
from joiner.model.k8s.requirements import Term, Terms
from joiner.model.k8s.taints import first_untolerated
from joiner.model.plan import UnschedulableCode, UnschedulableReason
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.limits import PoolLimits, RemainingLimits
from joiner.planning.scheduling.pod_groups import PodGroup
from joiner.planning.scheduling.pool_options import PoolOptions, match_key

_MAX_CAUSES_NAMED = 3
_ABSENCE_HINTS = {  # by the start of a resource's name
    POD_ENI: "; a pod with a security group needs the VPC CNI and a type with a trunk interface",
    HUGE_PAGES_PREFIX: "; if its nodes will have them, declare that in a NodeOverlay",
    "nvidia.com/mig-": "; if its nodes will have them, declare that in a NodeOverlay",
}


class PoolExplainer:
    """Says why one pool's options launch no node for a group. Similar groups share an answer, as there are many."""

    def __init__(self, options: PoolOptions, limits: RemainingLimits) -> None:
        self.pool = options.pool.name
        self._options = options
        self._limits = limits
        self._mismatches: dict[Hashable, UnschedulableReason | None] = {}
        self._misfits: dict[Hashable, UnschedulableReason | None] = {}
        self._shortages: dict[Hashable, UnschedulableReason | None] = {}

    def reason(self, group: PodGroup, is_limited: bool) -> UnschedulableReason | None:
        """Returns the pool's reason, or None if the pool has capacity for the group."""
        options = self._options
        if reason := self._incompatibility(group):
            return _too_slow(options, group) or reason
        if reason := _pool_blocker(options, group, self._limits):
            return reason
        key = (options.usable_key(group), is_limited)
        if key not in self._shortages:
            self._shortages[key] = _lack_of_capacity(options, group, self._limits, is_limited)
        return self._shortages[key]

    def lacking(self, group: PodGroup) -> Resources:
        """Returns the resources of which no type that suits the group has enough."""
        return self._options.lacking(group) if self._options.matching(group).any() else {}

    def _incompatibility(self, group: PodGroup) -> UnschedulableReason | None:
        options = self._options
        key = match_key(group)
        if key not in self._mismatches:
            self._mismatches[key] = _mismatch(options, group)
        if reason := self._mismatches[key]:
            return reason

        lacking = options.lacking(group)
        key = (key, *lacking) if lacking else options.fit_key(group)
        if key not in self._misfits:
            self._misfits[key] = _misfit(options, group)
        return self._misfits[key]


def worth_naming(amounts: Resources, names: Collection[str]) -> Resources:
    """Returns the amounts of these resources, less those of a DRA driver that a claim's own selection stands for."""
    implied = {name.partition("/")[0] for name in names if name.startswith(DEVICES_PREFIX) and "/" in name}
    implied |= {name for name in names if name.startswith(DEVICE_USE_PREFIX)}
    return {name: amount for name, amount in amounts.items() if name in names and name not in implied}


def _mismatch(options: PoolOptions, group: PodGroup) -> UnschedulableReason | None:
    """Returns why no node of the pool would suit the group, whatever its pods request."""
    template = options.node_template
    if taint := first_untolerated(options.pool.taints, group.shape.tolerations):
        return UnschedulableReason(UnschedulableCode.UNTOLERATED_TAINT, f"the pod does not tolerate {taint}")
    if template.resolved.problem:
        message = f"EC2NodeClass {template.node_class.name}: {template.resolved.problem}"
        return UnschedulableReason(UnschedulableCode.NODE_CLASS_NOT_READY, message)
    if not len(options.offerings):
        return UnschedulableReason(UnschedulableCode.NO_MATCHING_TYPE, _describe_empty_pool(options))
    if not options.accepting(group.shape).any():
        return UnschedulableReason(
            UnschedulableCode.NO_MATCHING_TYPE, _describe_unmet(options, group.shape.node_affinity)
        )
    if not options.matching(group).any():
        requirements = (requirement for terms in group.volume_terms for term in terms for requirement in term)
        if tie := next((each for each in requirements if each.key == labels.NODE_NAME_FIELD), None):
            message = f"one of its volumes is tied to node {' or '.join(tie.values)}, so no new node could run it"
            return UnschedulableReason(UnschedulableCode.NO_MATCHING_TYPE, message)
        needed = " and ".join(" or ".join(map(_describe_term, terms)) for terms in group.volume_terms)
        message = f"its volumes need {needed}, which no node of the pool that its selectors allow would have"
        return UnschedulableReason(UnschedulableCode.NO_MATCHING_TYPE, message)
    return None


def _misfit(options: PoolOptions, group: PodGroup) -> UnschedulableReason | None:
    """Returns why too few of the offerings that match the group have room for one of its pods."""
    if not options.fitting(group).any():
        return _lack_of_room(options, group)
    if options.cheapest_allowed(options.fitting(group)) is None:
        needed = " and ".join(f"{count} values of {key}" for key, count in options.pool.min_values.items())
        message = f"the types that fit the pod do not span the {needed} that minValues asks for"
        return UnschedulableReason(UnschedulableCode.MIN_VALUES, message)
    return None


def _too_slow(options: PoolOptions, group: PodGroup) -> UnschedulableReason | None:
    """Returns the reason for a group that the pool has no type for, if it would have one but for its minCpuSpeed."""
    min_speed = options.node_template.min_cpu_speed
    if not min_speed:
        return None
    any_speed = options.without_min_cpu_speed
    fitting = any_speed.fitting(group)
    if any_speed.cheapest_allowed(fitting) is None:
        return None
    if options.fitting(group).any():
        message = f"its minCpuSpeed of {min_speed:g} leaves too few of the types that fit the pod to meet minValues"
        return UnschedulableReason(UnschedulableCode.MIN_VALUES, message)
    offerings = any_speed.offerings
    fastest = max((offerings.type_names[index] for index in np.unique(offerings.type_of[fitting])), key=cpu_speed)
    message = (
        f"its minCpuSpeed of {min_speed:g} rules out every type that fits the pod; "
        f"the fastest is {fastest}, at {cpu_speed(fastest):g}"
    )
    return UnschedulableReason(UnschedulableCode.NO_MATCHING_TYPE, message)


def _lack_of_room(options: PoolOptions, group: PodGroup) -> UnschedulableReason:
    """Returns why none of the offerings that match the group has room for one of its pods."""
    matching = options.matching(group)
    lacking = options.lacking(group)
    if not lacking:
        return _too_large("no one type has room for all of the pod's requests together")
    if PODS in lacking:
        return _too_large(_describe_full_node(options, matching))

    too_small = {resource: free for resource, free in lacking.items() if not resource.startswith(HOST_PORT_PREFIX)}
    if not too_small:
        port = next(iter(lacking)).removeprefix(HOST_PORT_PREFIX)
        return UnschedulableReason(UnschedulableCode.HOST_PORT_CONFLICT, f"a DaemonSet takes host port {port}")
    too_small = worth_naming(too_small, too_small)
    if absent := [resource for resource in too_small if not options.offerings.allocatable(resource)[matching].any()]:
        hint = next((hint for prefix, hint in _ABSENCE_HINTS.items() if absent[0].startswith(prefix)), "")
        return _too_large(f"no type that the pod can use has {' or '.join(map(in_words, absent))}{hint}")
    sizes = " and ".join(describe(resource, free) for resource, free in too_small.items())
    hint = "; the node class's blockDeviceMappings set the disk" if EPHEMERAL_STORAGE in too_small else ""
    return _too_large(f"the largest type has room for {sizes}{hint}")


def _describe_full_node(options: PoolOptions, matching: Mask) -> str:
    """Says what the DaemonSets use up, when they leave no matching offering room for any pod."""
    daemon_sets = [
        daemon_set.pod.key
        for daemon_set in options.snapshot.daemon_sets
        if (options.accepting(daemon_set.shape) & matching).any()
    ]
    beside = f"beside the DaemonSets {', '.join(daemon_sets)}"
    if options.free_beside_daemon_sets(PODS)[matching].max() < 1:
        return f"a maxPods of {options.offerings.allocatable(PODS)[matching].max()} leaves no pod slot {beside}"
    short = [name for name in (CPU, MEMORY) if options.free_beside_daemon_sets(name)[matching].max() < 0]
    return f"no type has room {beside}" + (f", which request more {' and '.join(short)} than it has" if short else "")


def _too_large(message: str) -> UnschedulableReason:
    return UnschedulableReason(UnschedulableCode.TOO_LARGE, message)


def _pool_blocker(options: PoolOptions, group: PodGroup, limits: RemainingLimits) -> UnschedulableReason | None:
    """Returns why the pool launches nothing for the group now, whatever EC2 has available."""
    status = options.pool_status
    if status.launch_blocker:
        return status.launch_blocker
    if backoff_reason := options.backoff_reason(group.shape):
        return UnschedulableReason(UnschedulableCode.NODE_NOT_USED, backoff_reason)
    if status.target_nodes is not None and limits.nodes_left(options.pool.name) < 1:
        node_limit = status.limits.get(NODES, status.target_nodes)
        if node_limit < status.target_nodes:
            size = f"its limit is {node_limit} node(s)"
        else:
            size = f"it has its {status.target_nodes} node(s)"
        return UnschedulableReason(UnschedulableCode.LIMIT_REACHED, f"it is static, and {size}")
    return None


def _lack_of_capacity(
    options: PoolOptions, group: PodGroup, limits: RemainingLimits, is_limited: bool
) -> UnschedulableReason | None:
    """Returns why the offerings that fit the group are unavailable, or beyond the limits."""
    availability = options.offerings.availability
    usable = options.usable(group.without_topology)
    if not usable.any():
        message = availability.why_pool_unavailable(options.node_template) or _describe_shortage(options, group)
        return UnschedulableReason(UnschedulableCode.NO_CAPACITY, message)
    if not is_limited:
        return None
    if availability.is_on_probation(options.node_template):
        return UnschedulableReason(UnschedulableCode.NO_CAPACITY, PROBATION_MESSAGE)
    reservations = (options.offerings.listed[row].reservation for row in np.flatnonzero(usable))
    if all(reservation and limits.free_slots[reservation] < 1 for reservation in reservations):
        return UnschedulableReason(UnschedulableCode.NO_CAPACITY, "its reservations have no further free slot")
    if limits.is_hard(options.pool.name).any() and options.usable(group).any():
        message = _describe_limits(PoolLimits(limits, options.offerings), usable)
        return UnschedulableReason(UnschedulableCode.LIMIT_REACHED, message)
    return None


def _describe_term(term: Term) -> str:
    return " and ".join(map(str, term))


def _describe_empty_pool(options: PoolOptions) -> str:
    """Says why the pool has no offering at all."""
    zones = options.offerings.zones
    zone_requirements = [
        requirement
        for requirement in options.node_template.requirements
        if labels.SYNONYMS.get(requirement.key, requirement.key) == labels.ZONE
    ]
    if not any(all(requirement.allows(zone) for requirement in zone_requirements) for zone in zones):
        return f"the pool allows none of the zones that have a subnet: {', '.join(zones)}"
    return f"no instance type in {', '.join(zones)} satisfies the pool and its node class"


def _describe_unmet(options: PoolOptions, terms: Terms) -> str:
    """Names the requirements of the first node affinity term that no offering meets, or else the whole term."""
    if not terms:
        return "the pod's node affinity has only empty terms, which match no node"
    first_term, *other_terms = terms
    unmet = tuple(requirement for requirement in first_term if not options.labels.allows_any(requirement))
    suffix = ", nor its other affinity terms" if other_terms else ""
    return f"no node of the pool would satisfy {_describe_term(unmet or first_term)}{suffix}"


def _describe_shortage(options: PoolOptions, group: PodGroup) -> str:
    """Names the commonest causes for which the offerings that fit the group are unavailable."""
    offerings = options.offerings
    rows = np.flatnonzero(options.fitting(group))
    refusals = Counter(
        offerings.availability.why_unavailable(options.node_template, offerings.listed[row]) for row in rows
    )
    if refusals and all(refusal and refusal.cause is UnavailableCause.ZONE_BEING_LEFT for refusal in refusals):
        return "; ".join(refusal.message for refusal in refusals if refusal)
    commonest = [refusal for refusal, _ in refusals.most_common(_MAX_CAUSES_NAMED) if refusal]
    causes = ", ".join(refusal.message for refusal in commonest if refusal.message)
    if any(refusal.cause is UnavailableCause.VCPU_QUOTA for refusal in commonest):
        return f"the account's vCPU quota is used up ({causes}); raise it in Service Quotas"
    detail = f" ({causes})" if causes else ""
    return f"no type that fits can be had{detail}; EC2 will be asked again"


def _describe_limits(limits: PoolLimits, usable: Mask) -> str:
    """Says what is left of the hard limits that every usable offering exceeds; else that any does; else of all."""
    left = limits.left()
    exceeds = (limits.usage[usable] > left) & limits.is_hard  # usable offerings x limits
    if exceeds.all(0).any():
        is_named = exceeds.all(0)
    elif exceeds.any():
        is_named = exceeds.any(0)
    else:
        is_named = limits.is_hard
    amounts = [describe(limits.names[index], max(int(left[index]), 0)) for index in np.flatnonzero(is_named)]
    return f"the limits leave {' and '.join(amounts)}, too little for the further nodes that it needs"
