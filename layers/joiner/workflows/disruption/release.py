"""Releasing Joiner's nodes for an uninstall. The nodes keep running without Joiner."""

from joiner.aws import instances
from joiner.model.k8s.taints import DISRUPTED
from joiner.workflows.disruption import surge, taints
from joiner.workflows.runtime.runtime import Runtime


def release_nodes(runtime: Runtime) -> None:
    """Removes Joiner's finalizer, taint, hold and load balancer label from its Nodes, and reattaches detached pods.

    Karpenter uses the same taint, so only the nodes with this cluster's tags or Joiner's finalizer are touched.
    """
    owned_ids = {instance.id for instance in instances.owned(runtime.aws, runtime.settings.cluster)}
    for node in runtime.kube.nodes():
        label_patch = taints.labels_to_remove(node)
        is_tainted = node.has_taint(DISRUPTED)
        is_disrupted_by_joiner = node.instance_id in owned_ids and (label_patch or is_tainted)
        if not (node.has_finalizer or is_disrupted_by_joiner):
            continue
        if is_tainted:
            _, pods = runtime.kube.node_and_pods(node.name, node.instance_id)
            surge.reattach(runtime, pods)
        runtime.kube.update_node(
            node.name, node.instance_id, labels=label_patch, remove=[DISRUPTED], finalizer=False, lifts_hold=True
        )
        runtime.telemetry.info("Node released", node=node.name)
