"""Sorting parsed documents by what they are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from joiner.manifests import objects
from joiner.manifests.findings import Findings, Place, closest, quoted
from joiner.manifests.tree import Map, Seq

POOL_GROUP = "karpenter.sh"
CLASS_GROUP = "karpenter.k8s.aws"
AUTO_MODE = (
    "this is for EKS Auto Mode, whose nodes only AWS can launch; write an EC2NodeClass, refer to it with "
    "group karpenter.k8s.aws and kind EC2NodeClass, "
    "and rename eks.amazonaws.com/instance-* to karpenter.k8s.aws/instance-*"
)

_VERSIONS = {
    "NodePool": (POOL_GROUP, ("v1", "v1beta1")),
    "Provisioner": (POOL_GROUP, ("v1alpha5",)),
    "EC2NodeClass": (CLASS_GROUP, ("v1", "v1beta1")),
    "AWSNodeTemplate": (CLASS_GROUP, ("v1alpha1",)),
    "Cluster": ("joiner.dev", ("v1",)),
    "NodeOverlay": (POOL_GROUP, ("v1alpha1",)),
    "CapacityBuffer": ("autoscaling.x-k8s.io", ("v1beta1", "v1alpha1")),
}
_OWN_GROUPS = (POOL_GROUP, CLASS_GROUP, "joiner.dev")
_CORE_GROUPS = ("", "apps", "batch", "policy", "storage.k8s.io", "node.k8s.io", "scheduling.k8s.io")


@dataclass
class Documents:
    pools: list[Map] = field(default_factory=list)
    classes: list[Map] = field(default_factory=list)
    clusters: list[Map] = field(default_factory=list)
    overlays: list[Map] = field(default_factory=list)
    buffers: list[Map] = field(default_factory=list)
    objects: list[Map] = field(default_factory=list)  # of the kinds that planning reads
    others: list[Map] = field(default_factory=list)


def version_of(document: Map) -> str:
    return document.text("apiVersion").rpartition("/")[2]


def name_of(document: Map) -> str:
    return document.at("metadata").text("name")


def sort(parsed: Iterable[tuple[Place, Any]], findings: Findings) -> Documents:
    result, seen = Documents(), dict[tuple[str, ...], Map]()
    for document in (each for place, value in parsed for each in _flatten(place, value, findings)):
        if (bucket := _bucket(result, document, findings)) is None:
            continue
        is_namespaced = bucket is result.objects or bucket is result.buffers
        namespace = (document.at("metadata").text("namespace") or "default") if is_namespaced else ""
        role = "pool" if bucket is result.pools else "class" if bucket is result.classes else document["kind"]
        first = seen.setdefault((role, namespace, name_of(document)), document)
        if first is document or bucket is result.others or not name_of(document):
            bucket.append(document)
        elif first == document:
            findings.warning(document.at("metadata").where("name"), f"repeats {first.place}; remove one")
        else:
            fix = "merge the two" if bucket is result.clusters else "rename or remove one"
            findings.error(document.at("metadata").where("name"), f"this name is taken at {first.place}; {fix}")
    _note_others(result.others, findings)
    return result


def _flatten(place: Place, value: Any, findings: Findings) -> Iterator[Map]:
    if isinstance(value, Map) and value.text("kind").endswith("List") and "items" in value:
        for item in value.seq("items").maps():
            if kind := value.text("kind").removesuffix(
                "List"
            ):  # the API server leaves these out of a typed list's items
                item.default("kind", kind)
                item.default("apiVersion", value.text("apiVersion"))
        place, value = value.where("items"), value["items"] or value.seq("items")
    if isinstance(value, Seq):
        for index, item in enumerate(value):
            yield from _flatten(value.where(index), item, findings)
    elif isinstance(value, Map):
        yield value
    else:
        findings.error(place, "this is not a Kubernetes object; write a mapping with apiVersion, kind and metadata")


def _bucket(result: Documents, document: Map, findings: Findings) -> list[Map] | None:
    if missing := [key for key in ("apiVersion", "kind") if not (isinstance(document.get(key), str) and document[key])]:
        for key in missing:
            near = closest(key, document.keys() - {key})
            findings.error(
                document.where(near or key), f"unknown field; did you mean {key}?" if near else "is required; add it"
            )
        return None
    group, kind = document["apiVersion"].rpartition("/")[0], document["kind"]
    if (group, kind) == ("eks.amazonaws.com", "NodeClass"):
        findings.error(document.where("kind"), AUTO_MODE)
        return None
    is_ours = group in _OWN_GROUPS or "karpenter" in group or closest(group, _OWN_GROUPS, 0.85)
    if is_ours or kind == "CapacityBuffer" or (group in _CORE_GROUPS and kind in _VERSIONS):
        return _own_bucket(result, document, findings)
    if group in _CORE_GROUPS and (known := closest(kind, objects.KINDS, 0.85)):
        return result.objects if _is_spelt(document, known, findings) else None
    return result.others


def _own_bucket(result: Documents, document: Map, findings: Findings) -> list[Map] | None:
    if document["kind"] in ("NodeClaim", "Machine"):
        return result.others
    kind = closest(document["kind"], _VERSIONS, 0.6)
    if kind is None:
        findings.error(
            document.where("kind"), f"{quoted(document['kind'])} is unknown; use one of {', '.join(_VERSIONS)}"
        )
    if kind is None or not _is_spelt(document, kind, findings):
        return None
    group, versions = _VERSIONS[kind]
    version = version_of(document)
    if version not in versions:
        choices = " or ".join(f"{group}/{each}" for each in versions)
        findings.error(document.where("apiVersion"), f"{kind} has no version {quoted(version)}; use {choices}")
        return None
    if document["apiVersion"] != f"{group}/{version}":
        findings.warning(document.where("apiVersion"), f"{kind} belongs to the group {group}; write {group}/{version}")
        document["apiVersion"] = f"{group}/{version}"
    by_kind = {"Cluster": result.clusters, "NodeOverlay": result.overlays, "CapacityBuffer": result.buffers}
    return by_kind.get(kind, result.pools if group == POOL_GROUP else result.classes)


def _is_spelt(document: Map, kind: str, findings: Findings) -> bool:
    written = document["kind"]
    if written.lower() != kind.lower():
        findings.error(document.where("kind"), f"{quoted(written)} is unknown; did you mean {kind}?")
        return False
    if written != kind:
        findings.warning(document.where("kind"), f"{written} is read as {kind}; write it that way")
        document["kind"] = kind
    return True


def _note_others(skipped: list[Map], findings: Findings) -> None:
    if skipped:
        kinds = ", ".join(
            f"{count} {kind}" for kind, count in sorted(Counter(each["kind"] for each in skipped).items())
        )
        findings.note(skipped[0].place, f"skipped, as Joiner does not read them: {kinds}")
