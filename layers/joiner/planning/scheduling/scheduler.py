"""The scheduler: decides which pods go to existing nodes, and which nodes to launch for the rest.

    1. Subtract NodeClaims           first_fit.py
    2. Assign topology domains       topology.py, with topology_spread.py and pod_affinity.py
    3. Fill existing nodes           first_fit.py
    4. Pack new nodes                new_nodes.py
    5. Relax, and go back to 2       relaxation.py
    6. Add alternative offerings     alternative_offerings.py
    7. Check topology                simulation/topology_check.py

Step 1 is done once, and steps 2 to 7 are one attempt. Rules by hostname apply in steps 3 and 4: see hostname_rules.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.topology import PodSelector
from joiner.model.plan import Placement, Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning import growth
from joiner.planning.deadline import Deadline
from joiner.planning.packing.cache import PackingCache
from joiner.planning.packing.problem import Ints
from joiner.planning.scheduling import shared_volumes, unschedulable
from joiner.planning.scheduling.alternative_offerings import with_alternative_offerings
from joiner.planning.scheduling.dropping import without_refused_pods
from joiner.planning.scheduling.effort import Effort
from joiner.planning.scheduling.existing_nodes import ExistingNodes, PodsByNode
from joiner.planning.scheduling.first_fit import FirstFit, subtract_node_claims
from joiner.planning.scheduling.limits import PoolLimits, RemainingLimits
from joiner.planning.scheduling.new_nodes import NewNodePacker
from joiner.planning.scheduling.pod_groups import PodsByGroup, group_pods, merge_groups, selectors_of
from joiner.planning.scheduling.pod_matrix import PodMatrix
from joiner.planning.scheduling.pool_options import OptionsCache, RankedPoolOptions
from joiner.planning.scheduling.relaxation import Relaxation
from joiner.planning.scheduling.topology import DomainAssignment, Topology
from joiner.planning.simulation.topology_check import check_topology

# Once the effort is spent, another attempt is made only if it could place more than this share of the planned pods.
_WORTH_AN_ATTEMPT = 0.02


def solve(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    """Returns a plan in which each of the scenario's pods has a new node, an existing node, or a reason for neither."""
    snapshot = scenario.snapshot
    pods = scenario.pods_to_schedule
    beyond_help = {pod.key: entry for pod in pods if (entry := unschedulable.beyond_help(snapshot, pod))}
    if beyond_help:
        pods = [pod for pod in pods if pod.key not in beyond_help]
    plan = _schedule(scenario, options_cache, pods) if pods else Plan(lower_bound=0)
    warnings = unschedulable.daemon_set_warnings(snapshot, {node.pool for node in plan.launch})
    left_over = (unschedulable.with_refusals(snapshot, entry) for entry in plan.unschedulable)
    return replace(plan, unschedulable=(*left_over, *beyond_help.values()), warnings=tuple(warnings))


@dataclass(frozen=True)
class _Start:
    """What every attempt starts from, once the NodeClaims have been subtracted."""

    scenario: Scenario
    ranked_options: RankedPoolOptions
    groups: PodsByGroup  # the pods that still need a node
    existing: ExistingNodes  # with the pods of the next two fields on them
    held_pods: PodsByNode  # the pods that each NodeClaim was launched for
    early_pods: PodsByNode  # the pods that fit on a ready node if their preferences are ignored
    deadline: Deadline
    packings: PackingCache
    effort: Effort


def _schedule(scenario: Scenario, options_cache: OptionsCache, pods: list[Pod]) -> Plan:
    start = _prepare(scenario, options_cache, pods)
    plan = _best_plan(start, start.groups)
    if (
        not (plan.unschedulable and any(group.preference_count for group in start.groups))
        or start.deadline.is_expired()
    ):
        return plan
    # Under a limit, one pod's preference can cost another pod its node. So plan without preferences too.
    relaxed = merge_groups((group.relax_all(), members) for group, members in start.groups.items())
    return _fewest_unschedulable(plan, _best_plan(start, relaxed))


def _prepare(scenario: Scenario, options_cache: OptionsCache, pods: list[Pod]) -> _Start:
    """Groups the pods, subtracts the NodeClaims, and places the pods that need no attempt."""
    snapshot = scenario.snapshot
    existing = ExistingNodes(snapshot, scenario.state_nodes, respects_preferences=scenario.is_what_if)
    shapes = {pod.shape for pod in pods}
    anti_affinity_selectors = _existing_anti_affinity_selectors(snapshot, existing)
    groups = group_pods(snapshot, pods, anti_affinity_selectors.union(*map(selectors_of, shapes)))
    groups = shared_volumes.kept_together(groups, existing.state_nodes, snapshot.storage)
    if scenario.gang_requirements:  # which limit the nodes just as a zonal volume does
        terms = (scenario.gang_requirements,)
        groups = {replace(group, volume_terms=(*group.volume_terms, terms)): own for group, own in groups.items()}
    if snapshot.cluster.ignores_preferences:
        groups = merge_groups((group.ignoring_preferences(), members) for group, members in groups.items())

    held_pods, groups = subtract_node_claims(existing, groups)
    existing = existing.with_pods(held_pods)

    early_pods: PodsByNode = {}
    if not scenario.is_what_if:  # a running pod is not moved to a node that it likes less, just to save a node
        required = anti_affinity_selectors.union(*(selectors_of(shape, required_only=True) for shape in shapes))
        required |= {term.selector for group in groups for term in group.volume_affinity}
        early_pods, groups = _place_despite_preferences(existing, groups, required)
        existing = existing.with_pods(early_pods)

    waiting_shapes = list(dict.fromkeys(group.shape for group in groups))
    ranked_options = options_cache.ranked_options(waiting_shapes, _topology_keys(waiting_shapes))
    deadline = options_cache.deadline
    packings = PackingCache(deadline.is_expired)
    return _Start(scenario, ranked_options, groups, existing, held_pods, early_pods, deadline, packings, Effort())


def _place_despite_preferences(
    existing: ExistingNodes, groups: PodsByGroup, required_selectors: set[PodSelector]
) -> tuple[PodsByNode, PodsByGroup]:
    """Fills the ready nodes with pods that have preferences. Returns the pods placed, and all the pods that are left.

    kube-scheduler binds a pod to a ready node whatever the pod prefers, so no node is launched for a pod that fits.
    Pods that have a required topology rule, or that such a rule selects, are left for the attempts.
    """
    original_of = {}
    for group in groups:
        if group.preference_count and not (
            group.relax_all().has_topology_rules or group.matched_by & required_selectors
        ):
            original_of[group.relax_all()] = group
    matrix = PodMatrix({relaxed: groups[group] for relaxed, group in original_of.items()})
    first_fit = FirstFit(existing, matrix)
    first_fit.fill(existing.is_ready)

    tried = set(original_of.values())
    left = {group: pods for group, pods in groups.items() if group not in tried}
    left |= {original_of[relaxed]: pods for relaxed, pods in matrix.unplaced().items()}
    return first_fit.placed, left


def _best_plan(start: _Start, groups: PodsByGroup) -> Plan:
    """Returns the better of two ways to cut a topology spread short at a limit.

    Either every domain gets fewer pods, or some domains get none. Each way can place more pods than the other.
    """
    relaxation = Relaxation(groups, start.ranked_options, caps_evenly=True)
    plan = _attempt_until_done(start, relaxation)
    if not (relaxation.has_capped_evenly and plan.unschedulable) or start.deadline.is_expired():
        return plan
    uneven_plan = _attempt_until_done(start, Relaxation(groups, start.ranked_options, caps_evenly=False))
    return _fewest_unschedulable(plan, uneven_plan)


def _attempt_until_done(start: _Start, relaxation: Relaxation) -> Plan:
    """Repeats the attempt. The loop ends, as each failed attempt relaxes a preference, lowers a cap or drops a pod.

    Once time is up, one last attempt ignores every preference, and its plan stands whatever pods it leaves over.
    """
    is_last = False
    while (plan := _attempt(start, relaxation, is_last)) is None:
        if is_last := start.deadline.is_expired():
            relaxation.relax_everything()
    return plan


def _attempt(start: _Start, relaxation: Relaxation, is_last: bool) -> Plan | None:
    """Runs the steps once. Returns None if `relaxation` has changed, so that another attempt may do better."""
    # 1. Subtract NodeClaims: the result is the same for every attempt, and is in `start`.
    # 2. Assign topology domains.
    assignment = _assign_topology_domains(start, relaxation)
    if not is_last and relaxation.relax_preferences(assignment.unassigned):
        return None
    matrix = PodMatrix(assignment.groups, (group.without_topology for group in assignment.ordered_groups()))
    limits = RemainingLimits(start.scenario)

    # 3 and 4. Fill existing nodes, and pack new nodes.
    first_fit = _fill_existing_nodes(start, matrix)
    packers = _pack_new_nodes(start, matrix, limits)
    _place_colocated_pods(assignment, matrix, first_fit, packers)
    # A pod that is left over may need the limits.
    if not (start.scenario.is_what_if or start.scenario.gang or matrix.count.any()):
        _enlarge_for_growth(start.scenario.snapshot, packers)

    # 5. Relax.
    relaxation.record_limited(matrix)
    may_settle = start.effort.is_spent and _is_held_back_by_limits(start, relaxation, matrix, limits)
    if not (is_last or may_settle) and relaxation.relax(assignment, matrix):
        return None
    draft = Plan(
        place=_placements(start, first_fit.placed),
        unschedulable=relaxation.unschedulable_pods(assignment, matrix, limits),
        lower_bound=sum(packer.lower_bound() for packer in packers),
        binding_order=tuple(pod for _, pod in assignment.binding_order),
    )

    # 6 and 7. Add alternative offerings, and check topology. Step 2 cannot foresee everything, such as a domain that
    # is added by a node for other pods. If a pod is refused, keep each node's alternatives to its planned domain.
    for fixed_labels in (set(), _domain_labels(relaxation.groups)):
        plan = replace(draft, launch=with_alternative_offerings(packers, limits, fixed_labels))
        order, refused = check_topology(start.scenario, plan)
        if not refused:
            return replace(plan, binding_order=tuple(order))
    if is_last or (may_settle and len(refused) <= _WORTH_AN_ATTEMPT * len(order)):
        return without_refused_pods(start.scenario, plan)
    if may_settle and relaxation.relax(assignment, matrix):
        return None
    relaxation.drop([unschedulable.refused(start.scenario.snapshot, pod, rule) for pod, rule in refused])
    return None


def _is_held_back_by_limits(start: _Start, relaxation: Relaxation, matrix: PodMatrix, limits: RemainingLimits) -> bool:
    """Whether the limits leave no node for nearly all the pods left over, in any domain and whatever they prefer."""
    is_within_limits = cache(lambda options: PoolLimits(limits, options.offerings).within_limits())
    could_be_placed = 0
    is_limited = False
    for group, pods in matrix.unplaced().items():
        usable = start.ranked_options.usable(group.relax_all())
        if any((mask & is_within_limits(options)).any() for options, mask in usable.items()):
            if relaxation.can_relax(group):
                return False
            could_be_placed += len(pods)
        elif usable:
            is_limited = True
    placed = sum(map(matrix.placed_count, range(len(matrix.pod_groups))))
    return is_limited and could_be_placed <= _WORTH_AN_ATTEMPT * placed


def _assign_topology_domains(start: _Start, relaxation: Relaxation) -> DomainAssignment:
    snapshot = start.scenario.snapshot
    return Topology(snapshot, start.existing, start.ranked_options, relaxation.groups, relaxation.caps).assign()


def _fill_existing_nodes(start: _Start, matrix: PodMatrix) -> FirstFit:
    first_fit = FirstFit(start.existing, matrix)
    first_fit.fill(start.existing.is_open)
    return first_fit


def _pack_new_nodes(start: _Start, matrix: PodMatrix, limits: RemainingLimits) -> list[NewNodePacker]:
    """Packs the waiting pods into each pool in order of weight. Returns the packers that have nodes to launch."""
    packers: list[NewNodePacker] = []
    for options in start.ranked_options.all:
        waiting = (matrix.pod_groups[index] for index in matrix.packable_count().nonzero()[0].tolist())
        if not any(options in start.ranked_options.usable(group) for group in waiting):
            continue
        packer = NewNodePacker(
            start.ranked_options,
            options,
            matrix,
            limits,
            start.packings,
            start.effort,
            len(packers),
            start.scenario,
        )
        packer.pack()
        if packer.nodes:
            packers.append(packer)
    return packers


def _enlarge_for_growth(snapshot: Snapshot, packers: list[NewNodePacker]) -> None:
    """Gives a growing pool's launch room for the pods that come next, which would each get a small node otherwise."""
    for packer in packers:
        pool = packer.options.pool.name
        has_pending_pod = any(pod.needs_node and not pod.is_placeholder for node in packer.nodes for pod in node.pods)
        if has_pending_pod and (millicores := growth.launch_millicores(snapshot, pool)):
            packer.enlarge(millicores, partial(_requested_in_pool, snapshot, pool))


def _requested_in_pool(snapshot: Snapshot, pool: str) -> Ints:
    """Returns the CPU and the memory that the workload pods on a pool's nodes request."""
    requested = total_requests(growth.pods_in(snapshot, pool), snapshot.storage)
    return np.array([requested.get(CPU, 0), requested.get(MEMORY, 0)])


def _place_colocated_pods(
    assignment: DomainAssignment, matrix: PodMatrix, first_fit: FirstFit, packers: list[NewNodePacker]
) -> None:
    """Places the pods that must share a node with other planned pods, now that those pods have nodes."""
    for group in assignment.ordered_groups():
        if group.is_colocated:
            index = matrix.pod_groups.index(group)
            first_fit.place_colocated(index)
            for packer in packers:
                packer.place_colocated(index)


def _placements(start: _Start, filled_pods: PodsByNode) -> tuple[Placement, ...]:
    """Returns all the pods that each existing node is given, beginning with the pods that it was launched for."""
    placements = []
    for index in sorted({*start.held_pods, *start.early_pods, *filled_pods}):
        held = start.held_pods.get(index, [])
        pods = (*held, *start.early_pods.get(index, ()), *filled_pods.get(index, ()))
        if pods:
            placements.append(Placement(start.existing.state_nodes[index].name, pods, len(held)))
    return tuple(placements)


def _fewest_unschedulable(*plans: Plan) -> Plan:
    return min(plans, key=lambda plan: len(plan.unschedulable))


def _existing_anti_affinity_selectors(snapshot: Snapshot, existing: ExistingNodes) -> set[PodSelector]:
    """Returns the selectors in the required anti-affinity of running pods and of DaemonSets."""
    selectors = {term.selector for term in existing.anti_affinity_terms}
    for daemon_set in snapshot.daemon_sets:
        selectors |= {term.selector for term in daemon_set.shape.anti_affinity if not term.weight}
    return selectors


def _topology_keys(shapes: Iterable[PodShape]) -> set[str]:
    """Returns the topology key of every spread, pod affinity and anti-affinity of the shapes."""
    keys = set()
    for shape in shapes:
        keys |= {spread.key for spread in shape.spreads}
        keys |= {term.key for term in (*shape.affinity, *shape.anti_affinity)}
    return keys


def _domain_labels(groups: PodsByGroup) -> set[str]:
    """Returns the node labels that decide which domain a node is in, and whether a spread counts the node."""
    shapes = {group.shape for group in groups}
    keys = _topology_keys(shapes)
    for shape in shapes:
        if shape.spreads:
            keys |= {requirement.key for term in shape.node_affinity for requirement in term}
    return keys
