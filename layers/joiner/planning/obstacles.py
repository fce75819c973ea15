"""Why a pod gets no node, in plain words, for each pool."""

import numpy as np

from joiner.model.claims import pool_id
from joiner.model.plan import Obstacle, Stuck
from joiner.model.pods import Pod, Shape
from joiner.model.quantities import HOST_PORT_PREFIX, describe
from joiner.model.snapshot import Snapshot
from joiner.model.taints import first_untolerated
from joiner.planning.demand import Demand
from joiner.planning.limits import Allowance
from joiner.planning.menu import Menu
from joiner.planning.packing.problem import Mask

Finding = tuple[Obstacle, str]
_CLOSENESS = {obstacle: rank for rank, obstacle in enumerate(Obstacle)}


def unsupported(snapshot: Snapshot, pod: Pod) -> Stuck:
    reason = f"Joiner does not plan for {' or '.join(pod.shape.unsupported)}"
    return Stuck(pod, Obstacle.UNSUPPORTED, reason, dict.fromkeys(snapshot.blueprints, reason))


def explain(snapshot: Snapshot, demand: Demand, menus: list[Menu], allowance: Allowance) -> list[Stuck]:
    stuck = []
    for shape in map(int, np.flatnonzero(demand.count)):
        findings: dict[str, Finding] = {}
        for menu in menus:
            pool, finding = menu.blueprint.pool.name, _finding(snapshot, menu, demand, shape, allowance)
            findings[pool] = max(findings.get(pool, finding), finding, key=lambda each: _CLOSENESS[each[0]])
        code, reason = _summary(findings, demand.shapes[shape])
        by_pool = {pool: text for pool, (_, text) in findings.items()}
        stuck += [Stuck(pod, code, reason, by_pool) for pod in demand.waiting(shape)]
    return stuck


def _summary(findings: dict[str, Finding], shape: Shape) -> Finding:
    if not findings:
        return Obstacle.NO_POOL, "there is no NodePool"
    pool, (code, text) = max(findings.items(), key=lambda item: _CLOSENESS[item[1][0]])
    if code is Obstacle.TOO_LARGE:
        needs = [describe(*need) for need in shape.requests if not need[0].startswith((HOST_PORT_PREFIX, "pods"))]
        return code, f"no pool that it can use has a type with room for {' and '.join(needs) or 'a pod'}"
    return code, f"pool {pool}: {text}"


def _finding(snapshot: Snapshot, menu: Menu, demand: Demand, shape: int, allowance: Allowance) -> Finding:
    blueprint = menu.blueprint
    if taint := first_untolerated(blueprint.pool.taints, demand.shapes[shape].tolerations):
        return Obstacle.UNTOLERATED_TAINT, f"the pod does not tolerate {taint}"
    if blueprint.resolved.problem:
        return Obstacle.NODE_CLASS_NOT_READY, f"EC2NodeClass {blueprint.node_class.name}: {blueprint.resolved.problem}"
    if not len(menu):
        zones = ", ".join(menu.zones)
        return Obstacle.NO_MATCHING_TYPE, f"no instance type in {zones} satisfies the pool and its node class"
    if not menu.selected[shape].any():
        return Obstacle.NO_MATCHING_TYPE, _unmet_selector(menu, demand.shapes[shape])
    if not menu.suitable[shape].any():
        return _shortfall(menu, demand, shape)
    usable = menu.suitable[shape] & menu.available
    if not usable.any():
        paused = snapshot.barred.get(pool_id(blueprint.pool.name))
        return Obstacle.NO_CAPACITY, paused or "EC2 is short of every type that fits; it will be asked again"
    return Obstacle.LIMIT_REACHED, _limit_reached(menu, usable, allowance)


def _unmet_selector(menu: Menu, shape: Shape) -> str:
    if not shape.terms:
        return "the pod's node affinity has only empty terms, which match no node"
    term = shape.terms[0]
    unmet = [each for each in term if not menu.labels.allowing(each).any()] or term
    others = ", nor its other affinity terms" if len(shape.terms) > 1 else ""
    return f"no node of the pool would satisfy {' and '.join(map(str, unmet))}{others}"


def _shortfall(menu: Menu, demand: Demand, shape: int) -> Finding:
    most = menu.room[menu.selected[shape]].max(0)
    short = [(demand.resources[index], int(most[index])) for index in np.flatnonzero(demand.size[shape] > most)]
    if not short:
        return Obstacle.TOO_LARGE, "no one type has room for all of the pod's requests together"
    if sizes := [describe(*each) for each in short if not each[0].startswith(HOST_PORT_PREFIX)]:
        return Obstacle.TOO_LARGE, f"the largest type has room for {' and '.join(sizes)}"
    return Obstacle.HOST_PORT_CONFLICT, f"a DaemonSet takes host port {short[0][0].removeprefix(HOST_PORT_PREFIX)}"


def _limit_reached(menu: Menu, usable: Mask, allowance: Allowance) -> str:
    pool = menu.blueprint.pool.name
    names, left = allowance.names(pool), allowance.left(pool)
    over = menu.charges(names)[usable] > left
    binding = np.flatnonzero(over.all(0) if over.all(0).any() else over.any(0))
    remaining = " and ".join(describe(names[index], max(int(left[index]), 0)) for index in binding)
    return f"the limits leave {remaining}, too little for any type that fits"
