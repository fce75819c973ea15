"""Converts the input's pools and node classes, of any API version, to v1.

They are converted together, as an older pool can hold what v1 keeps in the node class: a kubelet block, or a whole
inline provider.
"""

import json
from collections import defaultdict
from dataclasses import dataclass

from joiner.manifests import tree, unexpanded
from joiner.manifests.conversion import node_class, node_pool
from joiner.manifests.conversion.fields import strip_server_fields
from joiner.manifests.conversion.node_pool import ConvertedPool
from joiner.manifests.documents import Documents, name_of
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map

_MAX_NAME_LENGTH = 63
_MAX_STEM_LENGTH = 58  # leaves room for a suffix such as "-2"


@dataclass(frozen=True)
class V1Documents:
    """The pools and node classes as v1 documents, which are not yet validated."""

    pools: list[Map]
    classes: list[Map]
    kubelets_without_class: dict[str, Map]  # by pool name: the kubelet blocks of pools whose class is not in the input


def to_v1(documents: Documents, kubernetes_version: str | None, findings: Findings) -> V1Documents:
    """Converts the pools and node classes in place, and adds the classes that the pools' own settings need."""
    for document in (*documents.pools, *documents.classes):
        strip_server_fields(document, findings)
        unexpanded.report(document, findings)
    pools = [node_pool.to_v1(document, findings) for document in documents.pools]

    classes = list(documents.classes)
    # A name that a pool only refers to is taken too, or a new class of that name would become the pool's class.
    taken_names = {name_of(document) for document in classes}
    taken_names |= {class_name_of(pool.document) for pool in pools if pool.inline_class is None}
    for pool in pools:
        if pool.inline_class is not None:
            _assign_new_class(pool.document, pool.inline_class, name_of(pool.document), taken_names)
            classes.append(pool.inline_class)
    for document in classes:
        node_class.to_v1(document, kubernetes_version, findings)
        node_pool.repair_kubelet(document.at("spec", "kubelet"), findings)

    classes_by_name = {name_of(document): document for document in classes}
    kubelets_without_class: dict[str, Map] = {}
    for class_name, class_pools in _group_by_class(pools).items():
        if class_name in classes_by_name:
            classes += _move_kubelets_to_class(class_pools, classes_by_name[class_name], taken_names, findings)
        else:
            kubelets_without_class |= {
                name_of(pool.document): pool.kubelet for pool in class_pools if pool.kubelet is not None
            }
    return V1Documents([pool.document for pool in pools], classes, kubelets_without_class)


def class_name_of(pool: Map) -> str:
    """Returns the name in a v1 pool's nodeClassRef, or the empty string."""
    return pool.at("spec", "template", "spec", "nodeClassRef").text("name")


def annotate_kubelets_without_class(converted: V1Documents) -> None:
    """Saves each kubelet block that has no class in the annotation that Karpenter's own conversion uses.

    `joiner convert` would otherwise lose these blocks.
    """
    for pool in converted.pools:
        if kubelet := converted.kubelets_without_class.get(name_of(pool)):
            pool.ensure("metadata", "annotations").put(node_pool.KUBELET_ANNOTATION, json.dumps(tree.plain(kubelet)))


def _group_by_class(pools: list[ConvertedPool]) -> dict[str, list[ConvertedPool]]:
    by_class_name = defaultdict(list)
    for pool in pools:
        by_class_name[class_name_of(pool.document)].append(pool)
    return by_class_name


def _move_kubelets_to_class(
    pools: list[ConvertedPool], shared_class: Map, taken_names: set[str], findings: Findings
) -> list[Map]:
    """Moves the pools' kubelet blocks to the class that the pools share, and returns any new classes.

    If the pools' blocks differ, each pool that has a block gets its own copy of the class.
    """
    class_name = name_of(shared_class)
    original_class = tree.copy(shared_class)
    new_classes = []
    for pool in pools:
        if pool.kubelet is None:
            continue
        if all(other.kubelet == pool.kubelet for other in pools):
            pool_class = shared_class
        else:
            pool_class = tree.copy(original_class)
            _assign_new_class(pool.document, pool_class, f"{class_name}-{name_of(pool.document)}", taken_names)
            new_classes.append(pool_class)
        pool_class.at("spec").put("kubelet", pool.kubelet)
        if original_class.at("spec", "kubelet") not in ({}, pool.kubelet):
            message = f"takes the place of the kubelet block of EC2NodeClass {class_name}; keep one"
            findings.warning(pool.kubelet.place, message)
    return new_classes


def _assign_new_class(pool: Map, new_class: Map, preferred_name: str, taken_names: set[str]) -> None:
    """Gives `new_class` a free name like `preferred_name`, and points the pool's nodeClassRef at that name."""
    name = preferred_name[:_MAX_NAME_LENGTH].rstrip("-.")
    stem = preferred_name[:_MAX_STEM_LENGTH].rstrip("-.")
    number = 1
    while name in taken_names:
        number += 1
        name = f"{stem}-{number}"
    taken_names.add(name)
    new_class.at("metadata").put("name", name)
    pool.at("spec", "template", "spec", "nodeClassRef").put("name", name)
