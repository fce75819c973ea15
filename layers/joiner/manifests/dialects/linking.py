"""Converting pools and classes together, as older pools hold parts of what v1 keeps in the class."""

import json
from collections import defaultdict
from dataclasses import dataclass

from joiner.manifests import placeholders, tree
from joiner.manifests.dialects import node_class, node_pool
from joiner.manifests.dialects.common import strip_export
from joiner.manifests.documents import Documents, name_of
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map


@dataclass(frozen=True)
class V1:
    pools: list[Map]
    classes: list[Map]
    stray_kubelets: dict[str, Map]  # by pool, where its class is not in the input


def to_v1(documents: Documents, kubernetes: str | None, findings: Findings) -> V1:
    for document in (*documents.pools, *documents.classes):
        strip_export(document, findings)
        placeholders.report(document, findings)
    pools = [node_pool.to_v1(document, findings) for document in documents.pools]
    classes = list(documents.classes)
    taken = {*map(name_of, classes), *(class_name(each.pool) for each in pools if each.inline_class is None)}
    for each in pools:
        if each.inline_class is not None:
            classes.append(_adopt(each.pool, each.inline_class, name_of(each.pool), taken))
    for document in classes:
        node_class.to_v1(document, kubernetes, findings)
        node_pool.repair_kubelet(document.at("spec", "kubelet"), findings)

    by_name, users, strays = {name_of(each): each for each in classes}, defaultdict(list), {}
    for each in pools:
        users[class_name(each.pool)].append(each)
    for name, sharers in users.items():
        original = tree.copy(by_name.get(name))
        for each in sharers:
            if each.kubelet is None:
                continue
            if original is None:
                strays[name_of(each.pool)] = each.kubelet
            elif all(other.kubelet == each.kubelet for other in sharers):
                by_name[name].at("spec").put("kubelet", each.kubelet)
            else:
                # Pools that share a class but not their kubelet settings need a class each.
                classes.append(_adopt(each.pool, tree.copy(original), f"{name}-{name_of(each.pool)}", taken))
                classes[-1].at("spec").put("kubelet", each.kubelet)
            if original and original.at("spec", "kubelet") not in ({}, each.kubelet):
                findings.warning(
                    each.kubelet.place, f"takes the place of the kubelet block of EC2NodeClass {name}; keep one"
                )
    return V1([each.pool for each in pools], classes, strays)


def class_name(pool: Map) -> str:
    return pool.at("spec", "template", "spec", "nodeClassRef").text("name")


def keep_stray_kubelets(converted: V1) -> None:
    """For printing: with no class to hold it, a kubelet block goes where Karpenter's own conversion puts it."""
    for pool in converted.pools:
        if kubelet := converted.stray_kubelets.get(name_of(pool)):
            pool.ensure("metadata", "annotations").put(node_pool.KUBELET_ANNOTATION, json.dumps(tree.plain(kubelet)))


def _adopt(pool: Map, new_class: Map, wish: str, taken: set[str]) -> Map:
    name, serial = wish[:63].rstrip("-."), 1
    while name in taken:
        serial += 1
        name = f"{wish[:58].rstrip('-.')}-{serial}"
    taken.add(name)
    new_class.at("metadata").put("name", name)
    pool.at("spec", "template", "spec", "nodeClassRef").put("name", name)
    return new_class
