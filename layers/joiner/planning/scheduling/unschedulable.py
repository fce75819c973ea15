"""Why a pod gets no node, in plain words, for each pool."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from joiner.model.availability import ON_PROBATION, Cause
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, HOST_PORT_PREFIX, MEMORY, NODES, PODS, describe
from joiner.model.k8s.requirements import Terms
from joiner.model.k8s.taints import UNREGISTERED, first_untolerated
from joiner.model.k8s.topology import PodTerm, Spread
from joiner.model.plan import UnschedulableCode, UnschedulablePod
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.limits import RemainingLimits
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pool_options import PoolOptions, RankedPoolOptions

Finding = tuple[UnschedulableCode, str]
_CLOSENESS = {obstacle: rank for rank, obstacle in enumerate(UnschedulableCode)}


def beyond_help(snapshot: Snapshot, pod: Pod) -> UnschedulablePod | None:
    """Where no node of any pool would get the pod running."""
    if pod.shape.unsupported:
        return _in_every_pool(
            snapshot,
            pod,
            UnschedulableCode.UNSUPPORTED,
            f"Joiner does not plan for {' or '.join(pod.shape.unsupported)}",
        )
    if pod.volume_claims and (problem := snapshot.storage.needs_of(pod).problem or _volume_in_use(snapshot, pod)):
        return _in_every_pool(snapshot, pod, UnschedulableCode.VOLUME_NOT_READY, problem)
    return None


def refused(snapshot: Snapshot, pod: Pod, rule: Spread | PodTerm) -> UnschedulablePod:
    code, what = (
        (UnschedulableCode.TOPOLOGY_SPREAD, "its spread")
        if isinstance(rule, Spread)
        else (UnschedulableCode.POD_AFFINITY, "an affinity or anti-affinity")
    )
    return _in_every_pool(
        snapshot, pod, code, f"beside the other pods planned, {what} over {rule.key} would keep it off its node"
    )


def explain(
    ranked_options: RankedPoolOptions,
    left: PodsByGroup,
    remaining_limits: RemainingLimits,
    limited: set[PodGroup],
    why: dict[PodGroup, Finding],
) -> list[UnschedulablePod]:
    """`limited` are the wants that a limit cut short, and `why` what their rules about other pods came up against."""
    stuck = []
    for pod_group, pods in left.items():
        findings: dict[str, Finding] = {}
        for options in ranked_options.all:
            finding = _mismatch(options, pod_group) or _hindrance(
                options,
                pod_group,
                remaining_limits,
                pod_group.without_topology in limited,
                why.get(pod_group.without_topology),
            )
            findings[options.pool.name] = max(
                findings.get(options.pool.name, finding), finding, key=lambda each: _CLOSENESS[each[0]]
            )
        code, reason = _summary(findings, pod_group)
        by_pool = {pool: text for pool, (_, text) in findings.items()}
        stuck += [UnschedulablePod(pod, code, reason, by_pool) for pod in pods]
    return stuck


def daemon_set_warnings(snapshot: Snapshot, pools: set[str]) -> Iterator[str]:
    """Ordinary pods can take the room planned for a DaemonSet that can neither arrive first nor preempt them."""
    for each in snapshot.daemon_sets:
        used = [pool for pool in snapshot.pools if pool.name in pools and each.shape.tolerates(pool.taints)]
        is_expired = any(not each.shape.tolerates((UNREGISTERED, *pool.startup_taints)) for pool in used)
        if is_expired and not each.has_priority and each.shape.requests.keys() & {CPU, MEMORY}:
            yield (
                f"DaemonSet {each.namespace}/{each.name} could lose its room on a new node to ordinary pods; "
                "give it a priorityClassName, such as system-node-critical"
            )


def _in_every_pool(snapshot: Snapshot, pod: Pod, code: UnschedulableCode, reason: str) -> UnschedulablePod:
    return UnschedulablePod(pod, code, reason, dict.fromkeys(snapshot.node_templates, reason))


def _volume_in_use(snapshot: Snapshot, pod: Pod) -> str:
    for key in (key for key in pod.volume_keys if snapshot.storage.claims[key].for_one_pod):
        if (user := snapshot.volume_users.get(key, pod)) is not pod:
            return f"PersistentVolumeClaim {key} is ReadWriteOncePod, and {user.key} has it"
    return ""


def _summary(findings: dict[str, Finding], pod_group: PodGroup) -> Finding:
    if not findings:
        return UnschedulableCode.NO_POOL, "there is no NodePool to buy from"
    pool, (code, text) = max(findings.items(), key=lambda item: _CLOSENESS[item[1][0]])
    if code is UnschedulableCode.TOO_LARGE:
        needs = [
            describe(*need) for need in pod_group.requests.items() if not need[0].startswith((HOST_PORT_PREFIX, PODS))
        ]
        return code, f"no pool that it can use has a type with room for {' and '.join(needs) or 'a pod'}"
    return code, f"pool {pool}: {text}"


def _mismatch(options: PoolOptions, pod_group: PodGroup) -> Finding | None:
    """Where even one such pod could never run in the pool."""
    node_template = options.node_template
    if taint := first_untolerated(options.pool.taints, pod_group.shape.tolerations):
        return UnschedulableCode.UNTOLERATED_TAINT, f"the pod does not tolerate {taint}"
    if node_template.resolved.problem:
        return (
            UnschedulableCode.NODE_CLASS_NOT_READY,
            f"EC2NodeClass {node_template.node_class.name}: {node_template.resolved.problem}",
        )
    if not len(options.offerings):
        return (
            UnschedulableCode.NO_MATCHING_TYPE,
            _empty_pool(options),
        )
    if not options.runs(pod_group.shape).any():
        return UnschedulableCode.NO_MATCHING_TYPE, _unmet(options, pod_group.shape.terms)
    if not options.selected(pod_group).any():
        wanted = " and ".join(" or ".join(" and ".join(map(str, term)) for term in terms) for terms in pod_group.places)
        return (
            UnschedulableCode.NO_MATCHING_TYPE,
            f"its volumes need {wanted}, which no node of the pool that its selectors allow would have",
        )
    if not options.suitable(pod_group).any():
        return _shortfall(options, pod_group)
    if options.spanning(options.suitable(pod_group)) is None:
        wanted = " and ".join(f"{least} values of {key}" for key, least in options.pool.min_values.items())
        return (
            UnschedulableCode.MIN_VALUES,
            f"the types that fit the pod do not span the {wanted} that minValues asks for",
        )
    return None


def _hindrance(
    options: PoolOptions, pod_group: PodGroup, remaining_limits: RemainingLimits, is_limited: bool, why: Finding | None
) -> Finding:
    """Where it could, but cannot now."""
    availability = options.offerings.availability
    status = options.pool_status
    if status.launch_blocker:
        return status.launch_blocker
    if refusal := options.refusal(pod_group.shape):
        return UnschedulableCode.NODE_NOT_USED, refusal
    if status.target_nodes is not None and remaining_limits.nodes_left(options.pool.name) < 1:
        most = status.limits.get(NODES, status.target_nodes)
        size = (
            f"its limit is {most} node(s)"
            if most < status.target_nodes
            else f"it has its {status.target_nodes} node(s)"
        )
        return UnschedulableCode.LIMIT_REACHED, f"it is static, and {size}"
    if not (usable := options.usable(pod_group.without_topology)).any():
        return UnschedulableCode.NO_CAPACITY, availability.pool_refusal(options.node_template) or _shortage(
            options, pod_group
        )
    if is_limited and availability.is_on_probation(options.node_template):
        return UnschedulableCode.NO_CAPACITY, ON_PROBATION
    slots = (options.offerings.listed[row].reservation for row in np.flatnonzero(usable))
    if is_limited and all(name and remaining_limits.slots[name] < 1 for name in slots):
        return UnschedulableCode.NO_CAPACITY, "its reservations have no further free slot"
    if is_limited and remaining_limits.is_hard(options.pool.name).any() and options.usable(pod_group).any():
        return UnschedulableCode.LIMIT_REACHED, _limit_reached(options, usable, remaining_limits)
    if why:
        return why
    if pod_group.spreads and not pod_group.affinities:
        rules = " and ".join(f"{each.key} with maxSkew {each.max_skew}" for each in pod_group.spreads)
        also = ", and to anti-affinity" * bool(pod_group.anti_affinities)
        return UnschedulableCode.TOPOLOGY_SPREAD, f"no node of the pool would keep to its spread over {rules}{also}"
    if pod_group.affinities:
        keys = " and ".join(dict.fromkeys(term.key for group in pod_group.affinities for term in group))
        return (
            UnschedulableCode.POD_AFFINITY,
            f"it has no room in the {keys} of a pod that its affinity selects, and a new node gives none",
        )
    keys = " and ".join(dict.fromkeys(term.key for term in pod_group.anti_affinities))
    whose = f"its anti-affinity over {keys}" if keys else "another pod's anti-affinity"
    return UnschedulableCode.POD_AFFINITY, f"{whose} rules out every node that the pool could add"


def _empty_pool(options: PoolOptions) -> str:
    zones = options.offerings.zones
    by_zone = [
        each for each in options.node_template.requirements if labels.SYNONYMS.get(each.key, each.key) == labels.ZONE
    ]
    if not any(all(each.allows(zone) for each in by_zone) for zone in zones):
        return f"the pool allows none of the zones that have a subnet: {', '.join(zones)}"
    return f"no instance type in {', '.join(zones)} satisfies the pool and its node class"


def _unmet(options: PoolOptions, terms: Terms) -> str:
    if not terms:
        return "the pod's node affinity has only empty terms, which match no node"
    unmet = [each for each in terms[0] if not options.labels.allowing(each).any()] or terms[0]
    others = ", nor its other affinity terms" if len(terms) > 1 else ""
    return f"no node of the pool would satisfy {' and '.join(map(str, unmet))}{others}"


def _shortfall(options: PoolOptions, pod_group: PodGroup) -> Finding:
    needs = pod_group.requests
    most = dict(zip(needs, options.room(needs)[options.selected(pod_group)].max(0).tolist(), strict=True))
    short = [(name, room) for name, room in most.items() if needs[name] > room]
    if PODS in dict(short) and (
        daemons := [
            each
            for each in options.snapshot.daemon_sets
            if (options.runs(each.shape) & options.selected(pod_group)).any()
        ]
    ):
        return (
            UnschedulableCode.TOO_LARGE,
            f"no type has room beside the DaemonSets {', '.join(each.pod.key for each in daemons)}",
        )
    if not short:
        return UnschedulableCode.TOO_LARGE, "no one type has room for all of the pod's requests together"
    if sizes := [describe(*each) for each in short if not each[0].startswith(HOST_PORT_PREFIX)]:
        if absent := [
            name for name, room in short if not room and "/" in name and not name.startswith(HOST_PORT_PREFIX)
        ]:
            return UnschedulableCode.TOO_LARGE, f"no type that the pod can use has {' or '.join(absent)}"
        hint = "; the node class's blockDeviceMappings set the disk" * (EPHEMERAL_STORAGE in dict(short))
        return UnschedulableCode.TOO_LARGE, f"the largest type has room for {' and '.join(sizes)}{hint}"
    return (
        UnschedulableCode.HOST_PORT_CONFLICT,
        f"a DaemonSet takes host port {short[0][0].removeprefix(HOST_PORT_PREFIX)}",
    )


def _shortage(options: PoolOptions, pod_group: PodGroup) -> str:
    rows = np.flatnonzero(options.suitable(pod_group))
    causes = Counter(
        options.offerings.availability.refusal(options.node_template, options.offerings.listed[row]) for row in rows
    )
    if causes and all(unavailable and unavailable.cause is Cause.ZONE_BEING_LEFT for unavailable in causes):
        return "; ".join(unavailable.message for unavailable in causes if unavailable)
    commonest = [unavailable for unavailable, _ in causes.most_common(3) if unavailable]
    named = ", ".join(unavailable.message for unavailable in commonest if unavailable.message)
    if any(unavailable.cause is Cause.VCPU_QUOTA for unavailable in commonest):
        return f"the account's vCPU quota is used up ({named}); raise it in Service Quotas"
    return f"no type that fits can be had{f' ({named})' if named else ''}; EC2 will be asked again"


def _limit_reached(options: PoolOptions, usable: Mask, remaining_limits: RemainingLimits) -> str:
    names, left = remaining_limits.names(options.pool.name), remaining_limits.left(options.pool.name)
    is_hard = remaining_limits.is_hard(options.pool.name)
    over = (options.offerings.charges(names)[usable] > left) & is_hard
    binding = np.flatnonzero(over.all(0) if over.all(0).any() else (over.any(0) | ~over.any()) & is_hard)
    remaining = " and ".join(describe(names[index], max(int(left[index]), 0)) for index in binding)
    return f"the limits leave {remaining}, too little for the further nodes that it needs"
