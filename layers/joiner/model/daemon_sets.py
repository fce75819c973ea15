"""DaemonSets as the cluster shows them, which can differ from what their templates say.

Admission can enlarge a DaemonSet's pods, and an operator can add the label that it selects after a node has booted.
A node that is sized without either is too small for the pods that it is launched for. A DaemonSet can also ask for
more than any node has. Keeping room for that one would stop every launch.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from joiner.model import late_labels
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB
from joiner.model.k8s.requirements import Terms, satisfied
from joiner.model.records.state import State

_NOWHERE: Terms = ()  # a node affinity with no term, which no node satisfies


def as_observed(
    daemon_sets: Sequence[DaemonSet],
    pods: Sequence[Pod],
    nodes: Sequence[Node],
    pools: Sequence[NodePool],
    catalog: Catalog,
    now: float,
    state: State,
) -> tuple[DaemonSet, ...]:
    """Returns the DaemonSets with the requests of their real pods, selecting the new nodes that they will run on."""
    if not daemon_sets:
        return ()
    newest_pods = _newest_pods(pods)
    groups = late_labels.group_alike(nodes, state, pools, catalog, now)
    observed = []
    for daemon_set in daemon_sets:
        shape = daemon_set.shape
        requests = shape.requests
        if pod := newest_pods.get(daemon_set.pod.workload):
            # The template still counts, as it may have grown since that pod was made.
            requests |= {name: max(amount, requests.get(name, 0)) for name, amount in pod.shape.request_items}
        learned_terms = [new for term in shape.node_affinity for new in late_labels.learned_terms(term, groups, now)]
        shape = replace(
            shape, request_items=tuple(sorted(requests.items())), node_affinity=(*shape.node_affinity, *learned_terms)
        )
        if _is_too_large(shape, pools, catalog):
            observed.append(replace(daemon_set, shape=replace(shape, node_affinity=_NOWHERE), is_too_large=True))
        else:
            observed.append(daemon_set if shape == daemon_set.shape else replace(daemon_set, shape=shape))
    return tuple(observed)


def _is_too_large(shape: PodShape, pools: Sequence[NodePool], catalog: Catalog) -> bool:
    """Whether a DaemonSet selects nodes of the pools, and asks for more CPU or memory than any such node has."""
    cpu, memory = shape.requests.get(CPU, 0), shape.requests.get(MEMORY, 0)
    tolerated = [pool for pool in pools if shape.tolerates(pool.taints)]
    too_small: list[InstanceType] = []
    large_enough: list[InstanceType] = []
    for instance_type in catalog.types.values():
        has_room = cpu <= instance_type.vcpu * 1000 and memory <= instance_type.memory_mib * MIB
        (large_enough if has_room else too_small).append(instance_type)
    return _may_select(shape, tolerated, too_small) and not _may_select(shape, tolerated, large_enough)


def _may_select(shape: PodShape, pools: Sequence[NodePool], types: Sequence[InstanceType]) -> bool:
    """Whether one of the pools allows one of the types, with labels that the shape's node affinity could accept."""
    for instance_type in types:
        type_labels = instance_type.labels()
        for pool in pools:
            if not satisfied((each for each in pool.requirements if each.key in type_labels), type_labels):
                continue
            known = pool.labels | type_labels | {labels.NODE_POOL: pool.name}
            open_keys = late_labels.ALWAYS_PREDICTED.union(each.key for each in pool.requirements) - known.keys()
            for term in shape.node_affinity:
                if satisfied((each for each in term if each.key not in open_keys), known):
                    return True
    return False


def _newest_pods(pods: Sequence[Pod]) -> dict[str, Pod]:
    """Returns each DaemonSet's newest pod, by workload. A pending pod counts, as it has been through admission."""
    daemon_pods = [pod for pod in pods if pod.owner_kind == "DaemonSet" and not pod.finished]
    daemon_pods.sort(key=lambda pod: (pod.created_at or 0, pod.shape.request_items))
    return {pod.workload: pod for pod in daemon_pods}
