"""Taking pods out of a finished plan, which is cheaper than planning again and leaves every other pod its node."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Placement, Plan, UnschedulablePod
from joiner.model.scenario import Scenario
from joiner.planning.scheduling import unschedulable
from joiner.planning.simulation.topology_check import check_topology


def without_pods(plan: Plan, keys: Collection[str], entries: Sequence[UnschedulablePod]) -> Plan:
    """Returns the plan with every mention of these pods removed, and these unschedulable `entries` added.

    A new node that loses all its pods is not launched.
    """

    def kept(pods: Iterable[Pod]) -> tuple[Pod, ...]:
        return tuple(pod for pod in pods if pod.key not in keys)

    launch = [replace(node, pods=pods) for node in plan.launch if (pods := kept(node.pods)) or not node.pods]
    place = [
        Placement(placement.node, pods, len(kept(placement.pods[: placement.nominated_count])))
        for placement in plan.place
        if (pods := kept(placement.pods))
    ]
    others = [entry for entry in plan.unschedulable if entry.pod.key not in keys]
    return replace(
        plan,
        launch=tuple(launch),
        place=tuple(place),
        unschedulable=(*others, *entries),
        binding_order=kept(plan.binding_order),
    )


def without_refused_pods(scenario: Scenario, plan: Plan) -> Plan:
    """Returns the plan without the pods that fail the topology check. They wait for a later pass."""
    while True:
        order, refused = check_topology(scenario, plan)
        if not refused:
            return replace(plan, binding_order=tuple(order))
        entries = [unschedulable.refused(scenario.snapshot, pod, rule) for pod, rule in refused]
        plan = without_pods(plan, {entry.pod.key for entry in entries}, entries)
