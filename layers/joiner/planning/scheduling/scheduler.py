"""The provisioning pipeline: subtract claims, pin domains, fill existing nodes, then pack each pool by weight.

An attempt that leaves pods over is repeated with less room in the domain that ran out, or with a preference given up.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod, Shape
from joiner.model.k8s.requirements import Term
from joiner.model.plan import Placement, Plan, Stuck
from joiner.model.scenario import Scene
from joiner.planning.scheduling import pod_groups, unschedulable
from joiner.planning.scheduling.existing_nodes import Fleet
from joiner.planning.scheduling.first_fit import Arrivals, Filling, left_in, subtract_claims
from joiner.planning.scheduling.limits import Allowance
from joiner.planning.scheduling.new_nodes import Order
from joiner.planning.scheduling.pod_groups import Groups, Want
from joiner.planning.scheduling.pod_matrix import Demand
from joiner.planning.scheduling.pool_options import Menus, Shop
from joiner.planning.scheduling.topology import Pinned, Pinner
from joiner.planning.simulation.topology_filter import play

_CAP_ROUNDS = 12  # after which a domain that runs out is closed to that want altogether


def place_and_pack(scene: Scene, shop: Shop) -> Plan:
    snapshot = scene.snapshot
    suspects = (pod for pod in scene.demand if pod.volume_claims or pod.shape.unsupported)
    hopeless = {pod.key: stuck for pod in suspects if (stuck := unschedulable.beyond_help(snapshot, pod))}
    pods = [pod for pod in scene.demand if pod.key not in hopeless] if hopeless else scene.demand
    plan = _plan(scene, shop, pods) if pods else Plan(lower_bound=0)
    warnings = unschedulable.daemon_set_warnings(snapshot, {node.pool for node in plan.launch})
    return replace(plan, unschedulable=(*plan.unschedulable, *hopeless.values()), warnings=tuple(warnings))


@dataclass(frozen=True)
class _Stage:
    """What every attempt starts from."""

    scene: Scene
    fleet: Fleet
    menus: Menus
    held: Arrivals
    settled: Arrivals  # placed before the first attempt, apart from those held


def _plan(scene: Scene, shop: Shop, pods: list[Pod]) -> Plan:
    snapshot = scene.snapshot
    fleet, shapes = Fleet(snapshot, scene.hosts, minds_preferences=scene.is_supposed), {pod.shape for pod in pods}
    repelling = {term.selector for term in fleet.repelling}
    repelling |= {t.selector for each in snapshot.daemon_sets for t in each.shape.anti_affinity if not t.weight}
    groups = pod_groups.group(snapshot, pods, repelling.union(*map(pod_groups.selectors_of, shapes)))
    held, groups = subtract_claims(fleet, groups)
    fleet = fleet.with_pods(held)

    # A ready node takes a pod whatever the pod prefers, so nothing is to be bought for one that fits.
    # A pod that is running is another matter: it is not moved to a place that it likes less, just to save a node.
    binding = repelling.union(*(pod_groups.selectors_of(shape, required_only=True) for shape in shapes))
    loose = {
        w.giving_up_all(): w
        for w in groups
        if w.preferences and not (scene.is_supposed or w.giving_up_all().has_rules or w.matched_by & binding)
    }
    demand = Demand({relaxed: groups[want] for relaxed, want in loose.items()})
    filling = Filling(fleet, demand)
    filling.fill(fleet.is_ready)
    for want in loose.values():
        del groups[want]
    groups |= {loose[relaxed]: left for relaxed, left in left_in(demand).items()}

    waiting = list(dict.fromkeys(want.shape for want in groups))
    menus = shop.menus(waiting, _topology_keys(waiting))
    stage = _Stage(scene, fleet.with_pods(filling.arrivals), menus, held, filling.arrivals)
    plan = _best(stage, groups)
    if plan.unschedulable and any(want.preferences for want in groups):
        # One pod's preference must not cost another its place, as it can under a limit.
        plain = _best(stage, _merged((want.giving_up_all(), pods) for want, pods in groups.items()))
        return min(plan, plain, key=lambda each: len(each.unschedulable))
    return plan


def _best(stage: _Stage, groups: Groups) -> Plan:
    """Where a limit cuts a spread short, either every domain gets fewer pods or some get none. Each can place more."""
    search = _Search(stage, groups, trims_evenly=True)
    plan = search.run()
    if not (search.was_trimmed and plan.unschedulable):
        return plan
    return min(plan, _Search(stage, groups, trims_evenly=False).run(), key=lambda each: len(each.unschedulable))


class _Search:
    """Each round gives up a preference, lowers a cap or drops a pod, so it comes to an end."""

    def __init__(self, stage: _Stage, groups: Groups, trims_evenly: bool) -> None:
        self._stage, self._groups, self._trims_evenly = stage, groups, trims_evenly
        self._limited: set[Want] = set()  # for which there were offerings, but not within the limits
        self._caps: dict[tuple[Want, Term], int] = {}
        self._cap_rounds = 0
        self._dropped: list[Stuck] = []

    def run(self) -> Plan:
        while (plan := self._attempt()) is None:
            pass
        return plan

    def _attempt(self) -> Plan | None:
        """None where something has changed, and another attempt may do better."""
        stage = self._stage
        pinned = Pinner(stage.scene.snapshot, stage.fleet, stage.menus, self._groups, self._caps).pin()
        if self._give_up_preferences(pinned.unplaced):
            return None
        demand = Demand(pinned.groups, (want.unpinned for want, _ in pinned.order))
        filling, allowance, orders = Filling(stage.fleet, demand), Allowance(stage.scene), []
        filling.fill(stage.fleet.is_open)
        for menu in stage.menus.all:
            if (demand.count * ~demand.follows).any():
                orders.append(order := Order(stage.menus, menu, demand, allowance, stage.scene.is_supposed))
                order.buy()
        orders = [order for order in orders if order.bought]
        for index in (
            demand.wants.index(want) for want in dict.fromkeys(want for want, _ in pinned.order) if want.follows
        ):
            filling.follow(index)
            for order in orders:
                order.follow(index)
        left = left_in(demand)
        self._limited |= {part.unpinned for part in left if self._is_for_sale(part)}
        if self._lower_caps(pinned, demand) or self._give_up_preferences(left):
            return None

        stuck = unschedulable.explain(stage.menus, {**pinned.unplaced, **left}, allowance, self._limited, pinned.why)
        plan = Plan(
            place=self._placements(filling.arrivals),
            unschedulable=(*stuck, *self._dropped),
            lower_bound=sum(order.lower_bound() for order in orders),
            order=tuple(pod for _, pod in pinned.order),
        )
        return self._with_nodes(plan, orders, allowance)

    def _with_nodes(self, plan: Plan, orders: list[Order], allowance: Allowance) -> Plan | None:
        """Alternatives come last, so that they use only the part of a limit that no pod needs.

        Pins cannot foresee all, such as a node bought for other pods that adds a domain. So the bindings are played
        through, with fewer alternatives if need be, and the pods that would be refused wait for a later pass.
        """
        scene, before = self._stage.scene, allowance.saved()
        for alike_in in (set(), _telling_labels(self._groups)):
            allowance.restore(before)
            plan = replace(plan, launch=tuple(node for order in orders for node in order.nodes(alike_in)))
            order, refused = play(scene, plan)
            if not refused:
                return replace(plan, order=tuple(order))
        self._dropped += [unschedulable.refused(scene.snapshot, pod, rule) for pod, rule in refused]
        keys = {pod.key for pod, _ in refused}
        self._groups = _merged(
            (want, [pod for pod in pods if pod.key not in keys]) for want, pods in self._groups.items()
        )
        return None

    @property
    def was_trimmed(self) -> bool:
        return any(not cell for _, cell in self._caps)

    def _lower_caps(self, pinned: Pinned, demand: Demand) -> bool:
        placed, short = Counter[tuple[Want, Term]](), set()
        for index, part in enumerate(demand.wants):
            if cell := pinned.cells.get(part):
                placed.update(dict.fromkeys([(part.unpinned, cell), (part.unpinned, ())], demand.placed(index)))
                if demand.count[index]:
                    short.add((part.unpinned, () if self._trims_evenly and self._is_for_sale(part) else cell))
        self._cap_rounds += bool(short)
        self._caps |= {key: placed[key] * (self._cap_rounds <= _CAP_ROUNDS) for key in short}
        return bool(short)

    def _is_for_sale(self, want: Want) -> bool:
        return not want.follows and any(self._stage.menus.usable(menu, want).any() for menu in self._stage.menus.all)

    def _give_up_preferences(self, left: Groups) -> bool:
        moved = {pod.key: want.giving_up_one() for want, pods in left.items() if self._can_relax(want) for pod in pods}
        if moved:
            self._groups = _merged(
                (moved.get(pod.key, want), [pod]) for want, pods in self._groups.items() for pod in pods
            )
        return bool(moved)

    def _can_relax(self, want: Want) -> bool:
        if want.given_up == want.preferences:
            return any(menu.discourages(want.shape) for menu in self._stage.menus.all)
        return want.given_up < want.preferences

    def _placements(self, arrivals: Arrivals) -> tuple[Placement, ...]:
        stage, placements = self._stage, []
        for index in sorted({*stage.held, *stage.settled, *arrivals}):
            held = stage.held.get(index, [])
            if pods := (*held, *stage.settled.get(index, ()), *arrivals.get(index, ())):
                placements.append(Placement(stage.fleet.hosts[index].name, pods, len(held)))
        return tuple(placements)


def _merged(parts: Iterable[tuple[Want, list[Pod]]]) -> Groups:
    groups: Groups = defaultdict(list)
    for want, pods in parts:
        if pods:
            groups[want] += pods
    return dict(groups)


def _topology_keys(shapes: Iterable[Shape]) -> set[str]:
    return {
        rule.key for shape in shapes for rules in (shape.spreads, shape.affinity, shape.anti_affinity) for rule in rules
    }


def _telling_labels(groups: Groups) -> set[str]:
    """The node labels that decide which domain a node is in, and whether a spread counts it."""
    shapes = {want.shape for want in groups}
    keys = _topology_keys(shapes)
    return keys | {each.key for shape in shapes if shape.spreads for term in shape.terms for each in term}
