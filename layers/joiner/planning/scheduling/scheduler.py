"""The provisioning pipeline: subtract claims, pin domains, fill existing nodes, then pack each pool by weight.

An attempt that leaves pods over is repeated with less room in the domain that ran out, or with a preference given up.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.requirements import Term
from joiner.model.plan import Placement, Plan, UnschedulablePod
from joiner.model.scenario import Scenario
from joiner.planning.scheduling import pod_groups, unschedulable
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.first_fit import Arrivals, FirstFit, left_in, subtract_claims
from joiner.planning.scheduling.limits import RemainingLimits
from joiner.planning.scheduling.new_nodes import NewNodePacker
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pod_matrix import PodMatrix
from joiner.planning.scheduling.pool_options import OptionsCache, RankedPoolOptions
from joiner.planning.scheduling.topology import DomainAssignment, Topology
from joiner.planning.simulation.topology_check import check_topology

_CAP_ROUNDS = 12  # after which a domain that runs out is closed to that want altogether


def solve(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    snapshot = scenario.snapshot
    suspects = (pod for pod in scenario.pods_to_schedule if pod.volume_claims or pod.shape.unsupported)
    hopeless = {pod.key: stuck for pod in suspects if (stuck := unschedulable.beyond_help(snapshot, pod))}
    pods = (
        [pod for pod in scenario.pods_to_schedule if pod.key not in hopeless] if hopeless else scenario.pods_to_schedule
    )
    plan = _plan(scenario, options_cache, pods) if pods else Plan(lower_bound=0)
    warnings = unschedulable.daemon_set_warnings(snapshot, {node.pool for node in plan.launch})
    return replace(plan, unschedulable=(*plan.unschedulable, *hopeless.values()), warnings=tuple(warnings))


@dataclass(frozen=True)
class _Stage:
    """What every attempt starts from."""

    scenario: Scenario
    existing: ExistingNodes
    ranked_options: RankedPoolOptions
    held: Arrivals
    settled: Arrivals  # placed before the first attempt, apart from those held


def _plan(scenario: Scenario, options_cache: OptionsCache, pods: list[Pod]) -> Plan:
    snapshot = scenario.snapshot
    existing, shapes = (
        ExistingNodes(snapshot, scenario.state_nodes, minds_preferences=scenario.is_what_if),
        {pod.shape for pod in pods},
    )
    repelling = {term.selector for term in existing.repelling}
    repelling |= {t.selector for each in snapshot.daemon_sets for t in each.shape.anti_affinity if not t.weight}
    groups = pod_groups.group_pods(snapshot, pods, repelling.union(*map(pod_groups.selectors_of, shapes)))
    held, groups = subtract_claims(existing, groups)
    existing = existing.with_pods(held)

    # A ready node takes a pod whatever the pod prefers, so nothing is to be bought for one that fits.
    # A pod that is running is another matter: it is not moved to a place that it likes less, just to save a node.
    binding = repelling.union(*(pod_groups.selectors_of(shape, required_only=True) for shape in shapes))
    loose = {
        w.relax_all(): w
        for w in groups
        if w.preferences and not (scenario.is_what_if or w.relax_all().has_rules or w.matched_by & binding)
    }
    matrix = PodMatrix({relaxed: groups[pod_group] for relaxed, pod_group in loose.items()})
    filling = FirstFit(existing, matrix)
    filling.fill(existing.is_ready)
    for pod_group in loose.values():
        del groups[pod_group]
    groups |= {loose[relaxed]: left for relaxed, left in left_in(matrix).items()}

    waiting = list(dict.fromkeys(pod_group.shape for pod_group in groups))
    ranked_options = options_cache.ranked_options(waiting, _topology_keys(waiting))
    stage = _Stage(scenario, existing.with_pods(filling.arrivals), ranked_options, held, filling.arrivals)
    plan = _best(stage, groups)
    if plan.unschedulable and any(pod_group.preferences for pod_group in groups):
        # One pod's preference must not cost another its place, as it can under a limit.
        plain = _best(stage, _merged((pod_group.relax_all(), pods) for pod_group, pods in groups.items()))
        return min(plan, plain, key=lambda each: len(each.unschedulable))
    return plan


def _best(stage: _Stage, groups: PodsByGroup) -> Plan:
    """Where a limit cuts a spread short, either every domain gets fewer pods or some get none. Each can place more."""
    search = _Search(stage, groups, trims_evenly=True)
    plan = search.run()
    if not (search.was_trimmed and plan.unschedulable):
        return plan
    return min(plan, _Search(stage, groups, trims_evenly=False).run(), key=lambda each: len(each.unschedulable))


class _Search:
    """Each round gives up a preference, lowers a cap or drops a pod, so it comes to an end."""

    def __init__(self, stage: _Stage, groups: PodsByGroup, trims_evenly: bool) -> None:
        self._stage, self._groups, self._trims_evenly = stage, groups, trims_evenly
        self._limited: set[PodGroup] = set()  # for which there were offerings, but not within the limits
        self._caps: dict[tuple[PodGroup, Term], int] = {}
        self._cap_rounds = 0
        self._dropped: list[UnschedulablePod] = []

    def run(self) -> Plan:
        while (plan := self._attempt()) is None:
            pass
        return plan

    def _attempt(self) -> Plan | None:
        """None where something has changed, and another attempt may do better."""
        stage = self._stage
        pinned = Topology(stage.scenario.snapshot, stage.existing, stage.ranked_options, self._groups, self._caps).pin()
        if self._give_up_preferences(pinned.unplaced):
            return None
        matrix = PodMatrix(pinned.groups, (pod_group.without_topology for pod_group, _ in pinned.order))
        filling, remaining_limits, orders = FirstFit(stage.existing, matrix), RemainingLimits(stage.scenario), []
        filling.fill(stage.existing.is_open)
        for options in stage.ranked_options.all:
            if (matrix.count * ~matrix.is_colocated).any():
                orders.append(
                    order := NewNodePacker(
                        stage.ranked_options, options, matrix, remaining_limits, stage.scenario.is_what_if
                    )
                )
                order.buy()
        orders = [order for order in orders if order.bought]
        for index in (
            matrix.pod_groups.index(pod_group)
            for pod_group in dict.fromkeys(pod_group for pod_group, _ in pinned.order)
            if pod_group.is_colocated
        ):
            filling.follow(index)
            for order in orders:
                order.follow(index)
        left = left_in(matrix)
        self._limited |= {part.without_topology for part in left if self._is_for_sale(part)}
        if self._lower_caps(pinned, matrix) or self._give_up_preferences(left):
            return None

        stuck = unschedulable.explain(
            stage.ranked_options, {**pinned.unplaced, **left}, remaining_limits, self._limited, pinned.why
        )
        plan = Plan(
            place=self._placements(filling.arrivals),
            unschedulable=(*stuck, *self._dropped),
            lower_bound=sum(order.lower_bound() for order in orders),
            order=tuple(pod for _, pod in pinned.order),
        )
        return self._with_nodes(plan, orders, remaining_limits)

    def _with_nodes(self, plan: Plan, orders: list[NewNodePacker], remaining_limits: RemainingLimits) -> Plan | None:
        """Alternatives come last, so that they use only the part of a limit that no pod needs.

        Pins cannot foresee all, such as a node bought for other pods that adds a domain. So the bindings are played
        through, with fewer alternatives if need be, and the pods that would be refused wait for a later pass.
        """
        scenario, before = self._stage.scenario, remaining_limits.saved()
        for alike_in in (set(), _telling_labels(self._groups)):
            remaining_limits.restore(before)
            plan = replace(plan, launch=tuple(node for order in orders for node in order.nodes(alike_in)))
            order, refused = check_topology(scenario, plan)
            if not refused:
                return replace(plan, order=tuple(order))
        self._dropped += [unschedulable.refused(scenario.snapshot, pod, rule) for pod, rule in refused]
        keys = {pod.key for pod, _ in refused}
        self._groups = _merged(
            (pod_group, [pod for pod in pods if pod.key not in keys]) for pod_group, pods in self._groups.items()
        )
        return None

    @property
    def was_trimmed(self) -> bool:
        return any(not cell for _, cell in self._caps)

    def _lower_caps(self, pinned: DomainAssignment, matrix: PodMatrix) -> bool:
        placed, short = Counter[tuple[PodGroup, Term]](), set()
        for index, part in enumerate(matrix.pod_groups):
            if cell := pinned.cells.get(part):
                placed.update(
                    dict.fromkeys([(part.without_topology, cell), (part.without_topology, ())], matrix.placed(index))
                )
                if matrix.count[index]:
                    short.add((part.without_topology, () if self._trims_evenly and self._is_for_sale(part) else cell))
        self._cap_rounds += bool(short)
        self._caps |= {key: placed[key] * (self._cap_rounds <= _CAP_ROUNDS) for key in short}
        return bool(short)

    def _is_for_sale(self, pod_group: PodGroup) -> bool:
        return not pod_group.is_colocated and any(
            self._stage.ranked_options.usable(options, pod_group).any() for options in self._stage.ranked_options.all
        )

    def _give_up_preferences(self, left: PodsByGroup) -> bool:
        moved = {
            pod.key: pod_group.relax_one()
            for pod_group, pods in left.items()
            if self._can_relax(pod_group)
            for pod in pods
        }
        if moved:
            self._groups = _merged(
                (moved.get(pod.key, pod_group), [pod]) for pod_group, pods in self._groups.items() for pod in pods
            )
        return bool(moved)

    def _can_relax(self, pod_group: PodGroup) -> bool:
        if pod_group.relaxed_preferences == pod_group.preferences:
            return any(options.discourages(pod_group.shape) for options in self._stage.ranked_options.all)
        return pod_group.relaxed_preferences < pod_group.preferences

    def _placements(self, arrivals: Arrivals) -> tuple[Placement, ...]:
        stage, placements = self._stage, []
        for index in sorted({*stage.held, *stage.settled, *arrivals}):
            held = stage.held.get(index, [])
            if pods := (*held, *stage.settled.get(index, ()), *arrivals.get(index, ())):
                placements.append(Placement(stage.existing.state_nodes[index].name, pods, len(held)))
        return tuple(placements)


def _merged(parts: Iterable[tuple[PodGroup, list[Pod]]]) -> PodsByGroup:
    groups: PodsByGroup = defaultdict(list)
    for pod_group, pods in parts:
        if pods:
            groups[pod_group] += pods
    return dict(groups)


def _topology_keys(shapes: Iterable[PodShape]) -> set[str]:
    return {
        rule.key for shape in shapes for rules in (shape.spreads, shape.affinity, shape.anti_affinity) for rule in rules
    }


def _telling_labels(groups: PodsByGroup) -> set[str]:
    """The node labels that decide which domain a node is in, and whether a spread counts it."""
    shapes = {pod_group.shape for pod_group in groups}
    keys = _topology_keys(shapes)
    return keys | {each.key for shape in shapes if shape.spreads for term in shape.terms for each in term}
