"""Late labels: those that a DaemonSet selects, and that an operator adds to a node after it has booted.

Joiner learns from real nodes which new nodes will get them. It also stores what a young node has shown, as a node that
turns out too small is soon removed, and the same launch would then be tried again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import Catalog
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.requirements import Requirement, Term, satisfied
from joiner.model.node_template import READY_LABELS
from joiner.model.records.node_claims import ObservedLabels
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot

_LABELLING_SECONDS = 300  # a younger node that lacks a label may yet get it
_RECENT_SECONDS = 3600  # for this long, the newest node alone shows what the next one will be like
_MAX_STORED_LABELS = 100  # for one pool and family, which keeps the item small
_FAMILY = labels.INSTANCE_PREFIX + "family"
# Operators label nodes by their devices, so a node says nothing about nodes that differ in these labels.
_DEVICE_KEYS = (labels.GPU_MANUFACTURER, labels.INSTANCE_PREFIX + "accelerator-manufacturer")
ALWAYS_PREDICTED = labels.WELL_KNOWN | {labels.NODE_POOL, labels.HOSTNAME, labels.NODE_NAME_FIELD, *READY_LABELS}


class AlikeNodes(NamedTuple):
    """The nodes of one pool that have the same make of device, or no device."""

    pool: str
    selector: Term  # matches these nodes, and new nodes like them
    predicted_keys: frozenset[str]  # the labels whose values Joiner knows before it launches such a node
    by_family: dict[str, list[Node]]  # newest first
    remembered: dict[str, ObservedLabels]  # by family


def group_alike(
    nodes: Sequence[Node], state: State, pools: Sequence[NodePool], catalog: Catalog, now: float
) -> list[AlikeNodes]:
    """Sorts the pools' nodes, and the stored labels of their earlier nodes, into groups."""
    nodes_by_pool_and_type = defaultdict(list)
    for node in _dated_from_ready(nodes, state, now):
        pool_name = node.labels.get(labels.NODE_POOL) or node.labels.get(labels.PROVISIONER_NAME, "")
        nodes_by_pool_and_type[pool_name, node.labels.get(labels.INSTANCE_TYPE, "")].append(node)
    records = {(record.pool, record.instance_type): record for record in state.seen_labels}

    pools_by_name = {pool.name: pool for pool in pools}
    groups: dict[Term, AlikeNodes] = {}
    for pool_name, type_name in sorted(nodes_by_pool_and_type.keys() | records.keys()):
        pool = pools_by_name.get(pool_name)
        if pool is None or type_name not in catalog.types:
            continue
        type_labels = catalog.types[type_name].labels()
        same_devices = [
            Requirement(key, "In", (type_labels[key],)) if key in type_labels else Requirement(key, "DoesNotExist")
            for key in _DEVICE_KEYS
        ]
        selector = (Requirement(labels.NODE_POOL, "In", (pool_name,)), *same_devices)
        predicted_keys = ALWAYS_PREDICTED.union(pool.labels, (requirement.key for requirement in pool.requirements))
        group = groups.setdefault(selector, AlikeNodes(pool_name, selector, predicted_keys, {}, {}))

        family = type_labels.get(_FAMILY, "")
        members = group.by_family.setdefault(family, [])
        members += nodes_by_pool_and_type[pool_name, type_name]
        members.sort(key=lambda node: (node.created_at, node.name), reverse=True)
        if record := records.get((pool_name, type_name)):
            group.remembered[family] = record
    return list(groups.values())


def _dated_from_ready(nodes: Sequence[Node], state: State, now: float) -> Iterator[Node]:
    """Yields the nodes with their age counted from when they became ready, as no operator's pod runs before that."""
    claims = {claim.instance_id: claim for claim in state.claims}
    for node in nodes:
        claim = claims.get(node.instance_id)
        yield replace(node, created_at=max(node.created_at, claim.ready_at or now)) if claim else node


def records_to_keep(snapshot: Snapshot) -> list[ObservedLabels]:
    """Returns the ObservedLabels that the table should hold, given what the newest nodes show."""
    terms = [term for daemon_set in snapshot.daemon_sets for term in daemon_set.shape.node_affinity]
    if not any(terms):
        return []
    records = []
    for group in group_alike(snapshot.nodes, snapshot.state, snapshot.pools, snapshot.catalog, snapshot.now):
        late_keys = {requirement.key for term in terms for requirement in _late_requirements(term, group)}
        for family in group.by_family:
            if late_keys and (record := _current_record(group, family, late_keys, snapshot.now)):
                records.append(record)
    return records


def _current_record(group: AlikeNodes, family: str, late_keys: set[str], now: float) -> ObservedLabels | None:
    """Returns the family's record, with the labels of its newest young node, or None if no label comes late.

    Only a young node adds labels, as an older one may have been labelled by hand.
    """
    record, newest_first = group.remembered.get(family), group.by_family[family]
    young_nodes = (node for node in newest_first if _may_yet_be_labelled(node, now))
    young = next((node for node in young_nodes if late_keys & node.labels.keys()), None)

    seen = _labels_that_still_come(record, newest_first, now) if record else {}
    if young:
        seen = seen | young.labels
    seen = {key: seen[key] for key in sorted(late_keys & seen.keys())[:_MAX_STORED_LABELS]}
    if not seen:
        return None

    if record:
        ready_at = young.created_at if young and seen != record.labels else record.node_ready_at
        return replace(record, labels=seen, node_ready_at=ready_at)
    assert young is not None
    return ObservedLabels(
        id=f"{group.pool}/{family}",
        pool=group.pool,
        instance_type=young.labels[labels.INSTANCE_TYPE],
        labels=seen,
        node_ready_at=young.created_at,
    )


def _labels_that_still_come(record: ObservedLabels, newest_first: list[Node], now: float) -> dict[str, str]:
    """Returns the record's labels, without those that a later node has had the time to get, and lacks."""
    settled = next((node for node in newest_first if not _may_yet_be_labelled(node, now)), None)
    if settled is None or settled.created_at <= record.node_ready_at:
        return record.labels
    return {key: value for key, value in record.labels.items() if settled.labels.get(key) == value}


def learned_terms(term: Term, groups: list[AlikeNodes], now: float) -> Iterator[Term]:
    """Yields a term for each group whose nodes come to have the labels that `term` needs and Joiner does not set.

    It selects the group's new nodes by labels that Joiner does know. Instance families and existing nodes that have
    gone without the late labels are left out.
    """
    for group in groups:
        late = _late_requirements(term, group)
        if not late:
            continue
        verdicts = {family: _gets_labels(late, nodes, now) for family, nodes in group.by_family.items()}
        verdicts |= {family: True for family, record in group.remembered.items() if satisfied(late, record.labels)}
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


def _late_requirements(term: Term, group: AlikeNodes) -> list[Requirement]:
    """Returns the term's requirements that need a label which Joiner does not set on the group's nodes."""
    return [each for each in term if each.key not in group.predicted_keys and not each.allows(None)]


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
