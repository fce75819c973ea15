"""Explaining why a pod gets no node: a reason for each pool, and a summary from the pool that came closest."""

from collections.abc import Iterator

from msgspec.structs import replace

from joiner.model.k8s.pods import RESOURCE_CLAIMS, TOO_LARGE_FOR_ANY_NODE, Pod
from joiner.model.k8s.quantities import (
    CPU,
    HOST_PORT_PREFIX,
    MAX_AMOUNT,
    MEMORY,
    PODS,
    describe,
)
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.k8s.topology import PodAffinityTerm, TopologySpread
from joiner.model.plan import UnschedulableCode, UnschedulablePod, UnschedulableReason
from joiner.model.snapshot import Snapshot
from joiner.planning.scheduling.limits import RemainingLimits
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pool_options import RankedPoolOptions
from joiner.planning.scheduling.pool_reasons import PoolExplainer, worth_naming

_MAX_REFUSALS_NAMED = 3
_MAX_REFUSAL_LENGTH = 250
_SHARED_VOLUME = UnschedulableReason(
    UnschedulableCode.POD_AFFINITY,
    "it shares a ReadWriteOnce volume, and a lack of room or its own rules keep it off the node that gets the volume",
)
_CLOSENESS = {code: code.closeness for code in UnschedulableCode}


def beyond_help(snapshot: Snapshot, pod: Pod) -> UnschedulablePod | None:
    """Returns why no node of any pool would get the pod running, or None if some node might."""
    if pod.claim_problem:
        return _in_every_pool(snapshot, pod, UnschedulableCode.CLAIM_NOT_MET, pod.claim_problem)
    if pod.shape.unsupported == (RESOURCE_CLAIMS,):
        message = "Joiner does not plan for resource claims in headroom or in a simulation"
        return _in_every_pool(snapshot, pod, UnschedulableCode.UNSUPPORTED, message)
    if pod.shape.unsupported:
        message = f"Joiner does not plan for {' or '.join(pod.shape.unsupported)}"
        return _in_every_pool(snapshot, pod, UnschedulableCode.UNSUPPORTED, message)
    if pod.volume_claims and (problem := _volume_problem(snapshot, pod)):
        return _in_every_pool(snapshot, pod, UnschedulableCode.VOLUME_NOT_READY, problem)
    return None


def with_refusals(snapshot: Snapshot, entry: UnschedulablePod) -> UnschedulablePod:
    """Returns the entry with the live pools that are refused, as the pod may have been meant for one of them."""
    if not snapshot.refusals:
        return entry
    selected = {value for term in entry.pod.shape.node_affinity for each in term for value in each.values}
    likeliest_first = sorted(snapshot.refusals, key=lambda refusal: refusal.name not in selected)
    named = [str(refusal)[:_MAX_REFUSAL_LENGTH] for refusal in likeliest_first[:_MAX_REFUSALS_NAMED]]
    by_pool = {
        refusal.name: f"it is refused: {refusal.message}"[:_MAX_REFUSAL_LENGTH]
        for refusal in snapshot.refusals
        if refusal.kind == "NodePool" and not refusal.uses_last_valid
    }
    return replace(entry, reason=". ".join((entry.reason, *named)), reasons_by_pool=entry.reasons_by_pool | by_pool)


def refused(snapshot: Snapshot, pod: Pod, rule: TopologySpread | PodAffinityTerm) -> UnschedulablePod:
    """Returns the entry for a pod that the topology check has refused because of this rule."""
    if isinstance(rule, TopologySpread):
        code = UnschedulableCode.TOPOLOGY_SPREAD
        rule_name = "its spread"
    else:
        code = UnschedulableCode.POD_AFFINITY
        rule_name = "an affinity or anti-affinity"
    message = f"beside the other pods planned, {rule_name} over {rule.key} would keep it off its node"
    return _in_every_pool(snapshot, pod, code, message)


def explain(
    ranked_options: RankedPoolOptions,
    left_over: PodsByGroup,
    limits: RemainingLimits,
    limited_groups: set[PodGroup],
    topology_reasons: dict[PodGroup, UnschedulableReason],
) -> list[UnschedulablePod]:
    """Returns an entry for each pod that is left over, with each pool's reason.

    `limited_groups` had usable offerings, but not within the limits. `topology_reasons` come from assigning domains.
    """
    explainers = [PoolExplainer(options, limits) for options in ranked_options.all]
    entries = []
    for group, pods in left_over.items():
        is_limited = group.without_topology in limited_groups
        topology_reason = topology_reasons.get(group.without_topology) or _topology_conflict(group)
        if group.volume_affinity:
            topology_reason = _SHARED_VOLUME
        reasons: dict[str, UnschedulableReason] = {}
        for explainer in explainers:
            reason = explainer.reason(group, is_limited) or topology_reason
            # A pool has options for each choice of its custom labels. The closest of them speaks for the pool.
            pool = explainer.pool
            reasons[pool] = max(reasons[pool], reason, key=_closeness) if pool in reasons else reason
        summary = _summary(reasons, group, explainers)
        messages = {pool: reason.message for pool, reason in reasons.items()}
        for pod in pods:
            entries.append(_on_claim_node(pod) or UnschedulablePod(pod, summary.code, summary.message, messages))
    return entries


def _on_claim_node(pod: Pod) -> UnschedulablePod | None:
    if not pod.claim_node:
        return None
    message = f"its resource claim is allocated on {pod.claim_node}, which cannot take it, so no new node would help"
    return UnschedulablePod(pod, UnschedulableCode.CLAIM_NOT_MET, message, {})


def daemon_set_warnings(snapshot: Snapshot, pool_names: set[str]) -> Iterator[str]:
    """Yields a warning for each DaemonSet that gets no room on these pools' new nodes, or could lose it.

    Ordinary pods can take the room if a taint keeps the DaemonSet from arriving first, and it cannot preempt them.
    """
    for daemon_set in snapshot.daemon_sets:
        shape = daemon_set.shape
        pools = [pool for pool in snapshot.pools if pool.name in pool_names and shape.tolerates(pool.taints)]
        arrives_late = any(not shape.tolerates((UNREGISTERED, *pool.startup_taints)) for pool in pools)
        if pools and daemon_set.is_too_large:
            yield f"DaemonSet {daemon_set.pod.key} {TOO_LARGE_FOR_ANY_NODE}"
        elif pools and RESOURCE_CLAIMS in shape.unsupported:
            yield f"DaemonSet {daemon_set.pod.key} has spec.resourceClaims, for which new nodes keep no devices"
        elif arrives_late and not daemon_set.has_priority and shape.requests.keys() & {CPU, MEMORY}:
            yield (
                f"DaemonSet {daemon_set.namespace}/{daemon_set.name} could lose its room on a new node to ordinary "
                "pods; give it a priorityClassName, such as system-node-critical"
            )


def _in_every_pool(snapshot: Snapshot, pod: Pod, code: UnschedulableCode, message: str) -> UnschedulablePod:
    return UnschedulablePod(pod, code, message, dict.fromkeys(snapshot.node_templates, message))


def _volume_problem(snapshot: Snapshot, pod: Pod) -> str | None:
    """Returns why one of the pod's volumes cannot be used on any node."""
    if problem := snapshot.storage.requirements_of(pod).problem:
        return problem
    for key in pod.volume_keys:
        if snapshot.storage.claims[key].for_one_pod:
            user = snapshot.volume_users.get(key, pod)
            if user.key != pod.key:
                return f"PersistentVolumeClaim {key} is ReadWriteOncePod, and {user.key} has it"
    return None


def _closeness(reason: UnschedulableReason) -> int:
    return _CLOSENESS[reason.code]


def _summary(
    reasons: dict[str, UnschedulableReason], group: PodGroup, explainers: list[PoolExplainer]
) -> UnschedulableReason:
    """Returns one reason for all pools, from the pool that came closest."""
    if not reasons:
        return UnschedulableReason(UnschedulableCode.NO_POOL, "there is no NodePool to launch from")
    pool = max(reasons, key=lambda pool: _closeness(reasons[pool]))
    code, message = reasons[pool]
    if code is not UnschedulableCode.TOO_LARGE:
        return UnschedulableReason(code, f"pool {pool}: {message}")
    too_large = [explainer for explainer in explainers if reasons[explainer.pool].code is code]
    short = {resource for explainer in too_large for resource in explainer.lacking(group)}
    if PODS in short:  # then the DaemonSets fill a node, whatever the pod requests
        return UnschedulableReason(code, f"pool {pool}: {message}")
    requests = [
        describe(resource, amount) + (" or more" if amount >= MAX_AMOUNT else "")  # larger requests are cut to that
        for resource, amount in worth_naming(group.requests, short or group.requests).items()
        if not resource.startswith((HOST_PORT_PREFIX, PODS))
    ]
    needed = " and ".join(requests) or "a pod"
    return UnschedulableReason(code, f"no pool that it can use has a type with room for {needed}")


def _topology_conflict(group: PodGroup) -> UnschedulableReason:
    """Returns the reason of last resort: the pool has capacity, so a topology rule must keep the group from it."""
    if group.affinities:
        keys = " and ".join(dict.fromkeys(term.key for affinity in group.affinities for term in affinity))
        message = f"it has no room in the {keys} of a pod that its affinity selects, and a new node gives none"
        return UnschedulableReason(UnschedulableCode.POD_AFFINITY, message)
    if group.spreads:
        spreads = " and ".join(f"{spread.key} with maxSkew {spread.max_skew}" for spread in group.spreads)
        message = f"no node of the pool would keep to its spread over {spreads}"
        if group.anti_affinities:
            message += ", and to anti-affinity"
        return UnschedulableReason(UnschedulableCode.TOPOLOGY_SPREAD, message)
    keys = " and ".join(dict.fromkeys(term.key for term in group.anti_affinities))
    rule = f"its anti-affinity over {keys}" if keys else "another pod's anti-affinity"
    return UnschedulableReason(UnschedulableCode.POD_AFFINITY, f"{rule} rules out every node that the pool could add")
