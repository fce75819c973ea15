"""Taking Joiner's marks off its nodes, which go on working without it."""

from joiner.aws import instances
from joiner.model.k8s import labels
from joiner.model.k8s.taints import DISRUPTED
from joiner.workflows.disruption import surge
from joiner.workflows.runtime.runtime import Runtime


def release_nodes(runtime: Runtime) -> None:
    """Karpenter uses the same taint, so only nodes with this cluster's tags or Joiner's finalizer are touched."""
    owned = {instance.id for instance in instances.owned(runtime.aws, runtime.settings.cluster)}
    for node in runtime.kube.nodes():
        is_excluded = node.labels.get(labels.EXCLUDE_FROM_LOAD_BALANCERS) == labels.BY_JOINER
        if node.has_finalizer or (node.instance_id in owned and (is_excluded or node.has_taint(DISRUPTED))):
            changes = {labels.EXCLUDE_FROM_LOAD_BALANCERS: None} if is_excluded else {}
            if node.has_taint(DISRUPTED):
                surge.reattach(runtime, runtime.kube.node_and_pods(node.name, node.instance_id)[1])
            runtime.kube.update_node(node.name, node.instance_id, labels=changes, remove=[DISRUPTED], finalizer=False)
            runtime.telemetry.info("Node released", node=node.name)
