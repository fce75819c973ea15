"""DaemonSets as the cluster shows them, which can differ from what their templates say.

Admission can enlarge a DaemonSet's pods, and an operator can add the label that it selects after a node has booted.
A node that is sized without either is too small for the pods that it is launched for. A DaemonSet can also ask for
more than any node has. Keeping room for that one would stop every launch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB
from joiner.model.k8s.requirements import Requirement, Term, Terms, satisfied
from joiner.model.node_template import READY_LABELS

_LABELLING_SECONDS = 300  # a younger node that lacks a label may yet get it
_RECENT_SECONDS = 3600  # for this long, the newest node alone shows what the next one will be like
_NOWHERE: Terms = ()  # a node affinity with no term, which no node satisfies
_FAMILY = labels.INSTANCE_PREFIX + "family"
# Operators label nodes by their devices, so a node says nothing about nodes that differ in these labels.
_DEVICE_KEYS = (labels.GPU_MANUFACTURER, labels.INSTANCE_PREFIX + "accelerator-manufacturer")
_ALWAYS_PREDICTED = labels.WELL_KNOWN | {labels.NODE_POOL, labels.HOSTNAME, labels.NODE_NAME_FIELD, *READY_LABELS}


class _AlikeNodes(NamedTuple):
    """The nodes of one pool that have the same make of device, or no device."""

    selector: Term  # matches these nodes, and new nodes like them
    predicted_keys: frozenset[str]  # the labels whose values Joiner knows before it launches such a node
    by_family: dict[str, list[Node]]  # newest first


def as_observed(
    daemon_sets: Sequence[DaemonSet],
    pods: Sequence[Pod],
    nodes: Sequence[Node],
    pools: Sequence[NodePool],
    catalog: Catalog,
    now: float,
) -> tuple[DaemonSet, ...]:
    """Returns the DaemonSets with the requests of their real pods, selecting the new nodes that they will run on."""
    if not daemon_sets:
        return ()
    newest_pods = _newest_pods(pods)
    groups = _group_alike(nodes, pools, catalog)
    observed = []
    for daemon_set in daemon_sets:
        shape = daemon_set.shape
        requests = shape.requests
        if pod := newest_pods.get(daemon_set.pod.workload):
            # The template still counts, as it may have grown since that pod was made.
            requests |= {name: max(amount, requests.get(name, 0)) for name, amount in pod.shape.request_items}
        learned_terms = [learned for term in shape.node_affinity for learned in _learned_terms(term, groups, now)]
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
            open_keys = _ALWAYS_PREDICTED.union(each.key for each in pool.requirements) - known.keys()
            for term in shape.node_affinity:
                if satisfied((each for each in term if each.key not in open_keys), known):
                    return True
    return False


def _newest_pods(pods: Sequence[Pod]) -> dict[str, Pod]:
    """Returns each DaemonSet's newest pod, by workload. A pending pod counts, as it has been through admission."""
    daemon_pods = [pod for pod in pods if pod.owner_kind == "DaemonSet" and not pod.finished]
    daemon_pods.sort(key=lambda pod: (pod.created_at or 0, pod.shape.request_items))
    return {pod.workload: pod for pod in daemon_pods}


def _group_alike(nodes: Sequence[Node], pools: Sequence[NodePool], catalog: Catalog) -> list[_AlikeNodes]:
    nodes_by_pool_and_type = defaultdict(list)
    for node in nodes:
        pool_name = node.labels.get(labels.NODE_POOL) or node.labels.get(labels.PROVISIONER_NAME, "")
        nodes_by_pool_and_type[pool_name, node.labels.get(labels.INSTANCE_TYPE, "")].append(node)

    pools_by_name = {pool.name: pool for pool in pools}
    groups: dict[Term, _AlikeNodes] = {}
    for (pool_name, type_name), members in sorted(nodes_by_pool_and_type.items()):
        pool = pools_by_name.get(pool_name)
        if pool is None or type_name not in catalog.types:
            continue
        type_labels = catalog.types[type_name].labels()
        same_devices = [
            Requirement(key, "In", (type_labels[key],)) if key in type_labels else Requirement(key, "DoesNotExist")
            for key in _DEVICE_KEYS
        ]
        selector = (Requirement(labels.NODE_POOL, "In", (pool_name,)), *same_devices)
        predicted_keys = _ALWAYS_PREDICTED.union(pool.labels, (requirement.key for requirement in pool.requirements))
        group = groups.setdefault(selector, _AlikeNodes(selector, predicted_keys, {}))
        family = group.by_family.setdefault(type_labels.get(_FAMILY, ""), [])
        family += members
        family.sort(key=lambda node: (node.created_at, node.name), reverse=True)
    return list(groups.values())


def _learned_terms(term: Term, groups: list[_AlikeNodes], now: float) -> Iterator[Term]:
    """Yields a term for each group whose nodes come to have the labels that `term` needs and Joiner does not set.

    It selects the group's new nodes by labels that Joiner does know. Instance families and existing nodes that have
    gone without the late labels are left out.
    """
    for group in groups:
        late = [each for each in term if each.key not in group.predicted_keys and not each.allows(None)]
        if not late:
            continue
        verdicts = {family: _gets_labels(late, nodes, now) for family, nodes in group.by_family.items()}
        if not any(verdicts.values()):
            continue
        other_families = sorted(family for family, verdict in verdicts.items() if verdict is False)
        other_nodes = sorted(
            node.name
            for family, nodes in group.by_family.items()
            if verdicts[family]
            for node in nodes
            if not (satisfied(late, node.labels) or _may_yet_be_labelled(node, now))
        )
        exceptions = {_FAMILY: other_families, labels.NODE_NAME_FIELD: other_nodes}
        yield (
            *group.selector,
            *(requirement for requirement in term if requirement not in late),
            *(Requirement(key, "NotIn", tuple(values)) for key, values in exceptions.items() if values),
        )


def _gets_labels(late: list[Requirement], newest_first: list[Node], now: float) -> bool | None:
    """Whether the next node like these will come to meet the requirements, or None if it is too early to say.

    The newest node must meet them. Unless it is recent, so must half of the nodes, as it may be labelled by hand.
    """
    judged = [node for node in newest_first if satisfied(late, node.labels) or not _may_yet_be_labelled(node, now)]
    if not judged:
        return None
    newest = judged[0]
    if not satisfied(late, newest.labels):
        return False
    labelled_count = sum(satisfied(late, node.labels) for node in judged)
    return now < newest.created_at + _RECENT_SECONDS or 2 * labelled_count >= len(judged)


def _may_yet_be_labelled(node: Node, now: float) -> bool:
    return now < node.created_at + _LABELLING_SECONDS
