"""Why a pod gets no node, in plain words, for each pool."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from joiner.model.availability import ON_PROBATION
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, HOST_PORT_PREFIX, MEMORY, NODES, PODS, describe
from joiner.model.k8s.requirements import Terms
from joiner.model.k8s.taints import UNREGISTERED, first_untolerated
from joiner.model.k8s.topology import PodTerm, Spread
from joiner.model.plan import Obstacle, Stuck
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.limits import Allowance, pool_limits
from joiner.planning.scheduling.pod_groups import Groups, Want
from joiner.planning.scheduling.pool_options import Menu, Menus

Finding = tuple[Obstacle, str]
_CLOSENESS = {obstacle: rank for rank, obstacle in enumerate(Obstacle)}


def beyond_help(snapshot: Snapshot, pod: Pod) -> Stuck | None:
    """Where no node of any pool would get the pod running."""
    if pod.shape.unsupported:
        return _in_every_pool(
            snapshot, pod, Obstacle.UNSUPPORTED, f"Joiner does not plan for {' or '.join(pod.shape.unsupported)}"
        )
    if pod.volume_claims and (problem := snapshot.storage.needs_of(pod).problem or _volume_in_use(snapshot, pod)):
        return _in_every_pool(snapshot, pod, Obstacle.VOLUME_NOT_READY, problem)
    return None


def refused(snapshot: Snapshot, pod: Pod, rule: Spread | PodTerm) -> Stuck:
    code, what = (
        (Obstacle.TOPOLOGY_SPREAD, "its spread")
        if isinstance(rule, Spread)
        else (Obstacle.POD_AFFINITY, "an affinity or anti-affinity")
    )
    return _in_every_pool(
        snapshot, pod, code, f"beside the other pods planned, {what} over {rule.key} would keep it off its node"
    )


def explain(
    menus: Menus, left: Groups, allowance: Allowance, limited: set[Want], why: dict[Want, Finding]
) -> list[Stuck]:
    """`limited` are the wants that a limit cut short, and `why` what their rules about other pods came up against."""
    stuck = []
    for want, pods in left.items():
        findings: dict[str, Finding] = {}
        for menu in menus.all:
            finding = _mismatch(menu, want) or _hindrance(
                menu, want, allowance, want.unpinned in limited, why.get(want.unpinned)
            )
            findings[menu.pool.name] = max(
                findings.get(menu.pool.name, finding), finding, key=lambda each: _CLOSENESS[each[0]]
            )
        code, reason = _summary(findings, want)
        by_pool = {pool: text for pool, (_, text) in findings.items()}
        stuck += [Stuck(pod, code, reason, by_pool) for pod in pods]
    return stuck


def daemon_set_warnings(snapshot: Snapshot, pools: set[str]) -> Iterator[str]:
    """Ordinary pods can take the room planned for a DaemonSet that can neither arrive first nor preempt them."""
    for each in snapshot.daemon_sets:
        used = [pool for pool in snapshot.pools if pool.name in pools and each.shape.tolerates(pool.taints)]
        is_late = any(not each.shape.tolerates((UNREGISTERED, *pool.startup_taints)) for pool in used)
        if is_late and not each.has_priority and each.shape.needs.keys() & {CPU, MEMORY}:
            yield (
                f"DaemonSet {each.namespace}/{each.name} could lose its room on a new node to ordinary pods; "
                "give it a priorityClassName, such as system-node-critical"
            )


def _in_every_pool(snapshot: Snapshot, pod: Pod, code: Obstacle, reason: str) -> Stuck:
    return Stuck(pod, code, reason, dict.fromkeys(snapshot.blueprints, reason))


def _volume_in_use(snapshot: Snapshot, pod: Pod) -> str:
    for key in (key for key in pod.volume_keys if snapshot.storage.claims[key].for_one_pod):
        if (user := snapshot.volume_users.get(key, pod)) is not pod:
            return f"PersistentVolumeClaim {key} is ReadWriteOncePod, and {user.key} has it"
    return ""


def _summary(findings: dict[str, Finding], want: Want) -> Finding:
    if not findings:
        return Obstacle.NO_POOL, "there is no NodePool to buy from"
    pool, (code, text) = max(findings.items(), key=lambda item: _CLOSENESS[item[1][0]])
    if code is Obstacle.TOO_LARGE:
        needs = [describe(*need) for need in want.needs.items() if not need[0].startswith((HOST_PORT_PREFIX, PODS))]
        return code, f"no pool that it can use has a type with room for {' and '.join(needs) or 'a pod'}"
    return code, f"pool {pool}: {text}"


def _mismatch(menu: Menu, want: Want) -> Finding | None:
    """Where even one such pod could never run in the pool."""
    blueprint = menu.blueprint
    if taint := first_untolerated(menu.pool.taints, want.shape.tolerations):
        return Obstacle.UNTOLERATED_TAINT, f"the pod does not tolerate {taint}"
    if blueprint.resolved.problem:
        return Obstacle.NODE_CLASS_NOT_READY, f"EC2NodeClass {blueprint.node_class.name}: {blueprint.resolved.problem}"
    if not len(menu.offerings):
        return (
            Obstacle.NO_MATCHING_TYPE,
            _empty_pool(menu),
        )
    if not menu.runs(want.shape).any():
        return Obstacle.NO_MATCHING_TYPE, _unmet(menu, want.shape.terms)
    if not menu.selected(want).any():
        wanted = " and ".join(" or ".join(" and ".join(map(str, term)) for term in terms) for terms in want.places)
        return (
            Obstacle.NO_MATCHING_TYPE,
            f"its volumes need {wanted}, which no node of the pool that its selectors allow would have",
        )
    if not menu.suitable(want).any():
        return _shortfall(menu, want)
    if menu.spanning(menu.suitable(want)) is None:
        wanted = " and ".join(f"{least} values of {key}" for key, least in menu.pool.min_values.items())
        return Obstacle.MIN_VALUES, f"the types that fit the pod do not span the {wanted} that minValues asks for"
    return None


def _hindrance(menu: Menu, want: Want, allowance: Allowance, is_limited: bool, why: Finding | None) -> Finding:
    """Where it could, but cannot now."""
    supply = menu.offerings.supply
    if menu.pool.name in menu.snapshot.asleep:
        return Obstacle.ASLEEP, supply.pool_refusal(menu.blueprint) or ""
    if refusal := menu.refusal(want.shape):
        return Obstacle.NODE_NOT_USED, refusal
    if menu.pool.replicas is not None and allowance.nodes_left(menu.pool.name) < 1:
        most = pool_limits(menu.snapshot, menu.pool.name).get(NODES, menu.pool.replicas)
        size = (
            f"its limit is {most} node(s)" if most < menu.pool.replicas else f"it has its {menu.pool.replicas} node(s)"
        )
        return Obstacle.LIMIT_REACHED, f"it is static, and {size}"
    if not (usable := menu.usable(want.unpinned)).any():
        return Obstacle.NO_CAPACITY, supply.pool_refusal(menu.blueprint) or _shortage(menu, want)
    if is_limited and supply.is_on_probation(menu.blueprint):
        return Obstacle.NO_CAPACITY, ON_PROBATION
    slots = (menu.offerings.listed[row].reservation for row in np.flatnonzero(usable))
    if is_limited and all(name and allowance.slots[name] < 1 for name in slots):
        return Obstacle.NO_CAPACITY, "its reservations have no further free slot"
    if is_limited and allowance.is_hard(menu.pool.name).any() and menu.usable(want).any():
        return Obstacle.LIMIT_REACHED, _limit_reached(menu, usable, allowance)
    if why:
        return why
    if want.spreads and not want.affinities:
        rules = " and ".join(f"{each.key} with maxSkew {each.max_skew}" for each in want.spreads)
        also = ", and to anti-affinity" * bool(want.anti_affinities)
        return Obstacle.TOPOLOGY_SPREAD, f"no node of the pool would keep to its spread over {rules}{also}"
    if want.affinities:
        keys = " and ".join(dict.fromkeys(term.key for group in want.affinities for term in group))
        return (
            Obstacle.POD_AFFINITY,
            f"it has no room in the {keys} of a pod that its affinity selects, and a new node gives none",
        )
    keys = " and ".join(dict.fromkeys(term.key for term in want.anti_affinities))
    whose = f"its anti-affinity over {keys}" if keys else "another pod's anti-affinity"
    return Obstacle.POD_AFFINITY, f"{whose} rules out every node that the pool could add"


def _empty_pool(menu: Menu) -> str:
    zones = menu.offerings.zones
    by_zone = [each for each in menu.blueprint.requirements if labels.SYNONYMS.get(each.key, each.key) == labels.ZONE]
    if not any(all(each.allows(zone) for each in by_zone) for zone in zones):
        return f"the pool allows none of the zones that have a subnet: {', '.join(zones)}"
    return f"no instance type in {', '.join(zones)} satisfies the pool and its node class"


def _unmet(menu: Menu, terms: Terms) -> str:
    if not terms:
        return "the pod's node affinity has only empty terms, which match no node"
    unmet = [each for each in terms[0] if not menu.labels.allowing(each).any()] or terms[0]
    others = ", nor its other affinity terms" if len(terms) > 1 else ""
    return f"no node of the pool would satisfy {' and '.join(map(str, unmet))}{others}"


def _shortfall(menu: Menu, want: Want) -> Finding:
    needs = want.needs
    most = dict(zip(needs, menu.room(needs)[menu.selected(want)].max(0).tolist(), strict=True))
    short = [(name, room) for name, room in most.items() if needs[name] > room]
    if PODS in dict(short) and (
        daemons := [each for each in menu.snapshot.daemon_sets if (menu.runs(each.shape) & menu.selected(want)).any()]
    ):
        return (
            Obstacle.TOO_LARGE,
            f"no type has room beside the DaemonSets {', '.join(each.pod.key for each in daemons)}",
        )
    if not short:
        return Obstacle.TOO_LARGE, "no one type has room for all of the pod's requests together"
    if sizes := [describe(*each) for each in short if not each[0].startswith(HOST_PORT_PREFIX)]:
        if absent := [
            name for name, room in short if not room and "/" in name and not name.startswith(HOST_PORT_PREFIX)
        ]:
            return Obstacle.TOO_LARGE, f"no type that the pod can use has {' or '.join(absent)}"
        hint = "; the node class's blockDeviceMappings set the disk" * (EPHEMERAL_STORAGE in dict(short))
        return Obstacle.TOO_LARGE, f"the largest type has room for {' and '.join(sizes)}{hint}"
    return Obstacle.HOST_PORT_CONFLICT, f"a DaemonSet takes host port {short[0][0].removeprefix(HOST_PORT_PREFIX)}"


def _shortage(menu: Menu, want: Want) -> str:
    rows = np.flatnonzero(menu.suitable(want))
    causes = Counter(menu.offerings.supply.refusal(menu.blueprint, menu.offerings.listed[row]) for row in rows)
    if causes and all(cause in menu.snapshot.left_zones.values() for cause in causes):
        return "; ".join(map(str, causes))
    named = ", ".join(cause for cause, _ in causes.most_common(3) if cause)
    if any(code in named for code in ("VcpuLimit", "MaxSpotInstanceCount")):
        return f"the account's vCPU quota is used up ({named}); raise it in Service Quotas"
    return f"no type that fits can be had{f' ({named})' if named else ''}; EC2 will be asked again"


def _limit_reached(menu: Menu, usable: Mask, allowance: Allowance) -> str:
    names, left = allowance.names(menu.pool.name), allowance.left(menu.pool.name)
    is_hard = allowance.is_hard(menu.pool.name)
    over = (menu.offerings.charges(names)[usable] > left) & is_hard
    binding = np.flatnonzero(over.all(0) if over.all(0).any() else (over.any(0) | ~over.any()) & is_hard)
    remaining = " and ".join(describe(names[index], max(int(left[index]), 0)) for index in binding)
    return f"the limits leave {remaining}, too little for the further nodes that it needs"
