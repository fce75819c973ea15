"""Marking a Node as disrupted, with a taint and a label for load balancers, and removing those marks again."""

import contextlib
from collections.abc import Iterable

from msgspec.structs import replace

from joiner.kube.transport import KubeError
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records.disruptions import Disruption, DisruptionPhase
from joiner.workflows.disruption import surge
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric


def taint(runtime: Runtime, disruption: Disruption) -> None:
    """Adds the `karpenter.sh/disrupted` taint, records the time, and says why in an Event on the Node."""
    node = runtime.kube.update_node(disruption.target.node, disruption.target.instance_id, add=[DISRUPTED])
    now = runtime.clock.now()
    runtime.table.save(replace(disruption, tainted_at=now))
    if disruption.tainted_at is None:  # a taint that is only put back is not counted again
        runtime.telemetry.count(Metric.DISRUPTIONS, Reason=disruption.reason.value)
    if node is None:
        return
    runtime.telemetry.info("Node tainted", node=node.name, reason=disruption.reason)
    action = "evicting pods from" if disruption.pod_uids_to_evict else "removing"
    with contextlib.suppress(KubeError):
        runtime.kube.create_event(
            node, "Disrupting", f"Joiner is {action} this node: {disruption.describe_cause()}", now
        )


def exclude_from_load_balancers(runtime: Runtime, nodes: Iterable[Node]) -> None:
    """Labels the nodes so that load balancers drop them. The label's value says that Joiner set it."""
    exclusion = {labels.EXCLUDE_FROM_LOAD_BALANCERS: labels.EXCLUDED_BY_JOINER}
    for node in nodes:
        if labels.EXCLUDE_FROM_LOAD_BALANCERS not in node.labels:
            runtime.kube.update_node(node.name, node.instance_id, labels=exclusion)


def untaint(runtime: Runtime, node_name: str, instance_id: str) -> None:
    """Removes the taint and the load balancer label, and reattaches any detached pods.

    Does nothing while another disruption of the instance needs the marks, as after a spot interruption warning.
    """
    if any(
        disruption.phase is not DisruptionPhase.CANCELLED for disruption in runtime.table.disruptions_of(instance_id)
    ):
        return
    node, pods = runtime.kube.node_and_pods(node_name, instance_id)
    if node:
        surge.reattach(runtime, pods)
        runtime.kube.update_node(node_name, instance_id, labels=labels_to_remove(node), remove=[DISRUPTED])


def labels_to_remove(node: Node) -> dict[str, None]:
    """Returns the label patch that undoes Joiner's exclusion from load balancers. Anyone else's exclusion stays."""
    if node.labels.get(labels.EXCLUDE_FROM_LOAD_BALANCERS) == labels.EXCLUDED_BY_JOINER:
        return {labels.EXCLUDE_FROM_LOAD_BALANCERS: None}
    return {}
