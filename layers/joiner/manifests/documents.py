"""Groups parsed documents by kind, and checks their apiVersion, kind and name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from joiner.kube import addons
from joiner.manifests import objects, skipped
from joiner.manifests.findings import Findings, Place, closest_match, quoted
from joiner.manifests.tree import Map, Seq

POOL_GROUP = "karpenter.sh"
CLASS_GROUP = "karpenter.k8s.aws"
# The rest of a sentence whose subject is a NodeClass of EKS Auto Mode, or a pool that refers to such a NodeClass.
IS_FOR_AUTO_MODE = (
    "is for EKS Auto Mode, whose nodes only AWS can launch; write an EC2NodeClass, refer to it with "
    "group karpenter.k8s.aws and kind EC2NodeClass, "
    "and rename eks.amazonaws.com/instance-* to karpenter.k8s.aws/instance-*"
)


class _Api(NamedTuple):
    group: str
    versions: tuple[str, ...]


# The kinds that configure Joiner, with the API group and the versions that are read.
_CONFIG_KINDS = {
    "NodePool": _Api(POOL_GROUP, ("v1", "v1beta1")),
    "Provisioner": _Api(POOL_GROUP, ("v1alpha5",)),
    "EC2NodeClass": _Api(CLASS_GROUP, ("v1", "v1beta1")),
    "AWSNodeTemplate": _Api(CLASS_GROUP, ("v1alpha1",)),
    "Cluster": _Api("joiner.dev", ("v1",)),
    "NodeOverlay": _Api(POOL_GROUP, ("v1alpha1",)),
    "CapacityBuffer": _Api("autoscaling.x-k8s.io", ("v1beta1", "v1alpha1")),
}
_CONFIG_GROUPS = (POOL_GROUP, CLASS_GROUP, "joiner.dev")
_BUILT_IN_GROUPS = ("", "apps", "batch", "policy", "storage.k8s.io", "node.k8s.io", "scheduling.k8s.io")


@dataclass
class Documents:
    """The input's documents by kind, each list in input order."""

    pools: list[Map] = field(default_factory=list)  # NodePools and Provisioners
    classes: list[Map] = field(default_factory=list)  # EC2NodeClasses and AWSNodeTemplates
    clusters: list[Map] = field(default_factory=list)
    overlays: list[Map] = field(default_factory=list)
    buffers: list[Map] = field(default_factory=list)
    objects: list[Map] = field(default_factory=list)  # pods, nodes and the other kinds that planning reads
    others: list[Map] = field(default_factory=list)  # not read, but passed through by `joiner convert`


def version_of(document: Map) -> str:
    """Returns the document's apiVersion without its group, such as "v1beta1"."""
    return document.text("apiVersion").rpartition("/")[2]


def name_of(document: Map) -> str:
    """Returns the document's metadata.name, or the empty string."""
    return document.at("metadata").text("name")


def group_by_kind(parsed: Iterable[tuple[Place, Any]], findings: Findings) -> Documents:
    """Groups the parsed documents. A document with a wrong header or a repeated name is reported and left out."""
    documents = Documents()
    first_by_identity: dict[tuple[str, str, str], Map] = {}
    for place, value in parsed:
        for document in _flatten_lists(place, value, findings):
            destination = _destination(documents, document, findings)
            if destination is None:
                continue
            if destination is documents.others:  # another API group's kind may share a name with one of Joiner's
                destination.append(document)
                continue
            first = first_by_identity.setdefault(_identity(documents, destination, document), document)
            name_place = document.at("metadata").place_of("name")
            if first is document or not name_of(document):
                destination.append(document)
            elif first == document:
                findings.warning(name_place, f"repeats {first.place}; remove one")
            else:
                fix = "merge the two" if destination is documents.clusters else "rename or remove one"
                findings.error(name_place, f"this name is taken at {first.place}; {fix}")
    read_by_addons = addons.config_map_names(documents.objects)
    unread = [each for each in documents.others if each["kind"] != "ConfigMap" or name_of(each) not in read_by_addons]
    skipped.report(unread, findings)
    return documents


def _identity(documents: Documents, destination: list[Map], document: Map) -> tuple[str, str, str]:
    """Returns the (kind, namespace, name) that must be unique. A legacy kind shares names with its successor."""
    kind = document["kind"]
    namespace = ""
    if destination is documents.pools:
        kind = "pool"
    elif destination is documents.classes:
        kind = "class"
    elif destination is documents.objects or destination is documents.buffers:
        namespace = document.at("metadata").text("namespace") or "default"
    return kind, namespace, name_of(document)


def _flatten_lists(place: Place, value: Any, findings: Findings) -> Iterator[Map]:
    """Yields the objects in a document: the document itself, or the items of a List, a PodList or a YAML list."""
    if isinstance(value, Map) and value.text("kind").endswith("List") and "items" in value:
        if item_kind := value.text("kind").removesuffix("List"):
            # The API server leaves kind and apiVersion out of the items of a typed list.
            for item in value.seq("items").maps():
                item.put_default("kind", item_kind)
                item.put_default("apiVersion", value.text("apiVersion"))
        place = value.place_of("items")
        value = value["items"] or value.seq("items")
    if isinstance(value, Seq):
        for index, item in enumerate(value):
            yield from _flatten_lists(value.place_of(index), item, findings)
    elif isinstance(value, Map):
        yield value
    else:
        findings.error(place, "this is not a Kubernetes object; write a mapping with apiVersion, kind and metadata")


def _destination(documents: Documents, document: Map, findings: Findings) -> list[Map] | None:
    """Returns the list of `documents` that the document belongs in, or None after reporting an error."""
    if not _check_header(document, findings):
        return None
    group = document["apiVersion"].rpartition("/")[0]
    kind = document["kind"]
    if (group, kind) == ("eks.amazonaws.com", "NodeClass"):
        findings.error(document.place_of("kind"), f"this {IS_FOR_AUTO_MODE}")
        return None
    if _is_meant_as_config(group, kind):
        return _config_destination(documents, document, findings)
    if (group, kind) in objects.CUSTOM_KINDS:
        return documents.objects
    object_kind = closest_match(kind, objects.KINDS, cutoff=0.85) if group in _BUILT_IN_GROUPS else None
    if object_kind is None:
        return documents.others
    return documents.objects if _check_kind_spelling(document, object_kind, findings) else None


def _check_header(document: Map, findings: Findings) -> bool:
    """Reports a missing or misspelt apiVersion or kind field. Returns whether the document has both."""
    has_both = True
    for key in ("apiVersion", "kind"):
        if isinstance(document.get(key), str) and document[key]:
            continue
        has_both = False
        if misspelt := closest_match(key, document.keys() - {key}):
            findings.error(document.place_of(misspelt), f"unknown field; did you mean {key}?")
        else:
            findings.error(document.place_of(key), "is required; add it")
    return has_both


def _is_meant_as_config(group: str, kind: str) -> bool:
    """Whether the author meant one of _CONFIG_KINDS, even if the API group is misspelt or left out."""
    if group in _CONFIG_GROUPS or "karpenter" in group or closest_match(group, _CONFIG_GROUPS, cutoff=0.85):
        return True
    return kind == "CapacityBuffer" or (group in _BUILT_IN_GROUPS and kind in _CONFIG_KINDS)


def _config_destination(documents: Documents, document: Map, findings: Findings) -> list[Map] | None:
    """Like `_destination`, for a document that is meant as configuration. Corrects a wrong API group."""
    if document["kind"] in ("NodeClaim", "Machine"):
        return documents.others
    kind = closest_match(document["kind"], _CONFIG_KINDS, cutoff=0.6)
    if kind is None:
        message = f"{quoted(document['kind'])} is unknown; use one of {', '.join(_CONFIG_KINDS)}"
        findings.error(document.place_of("kind"), message)
        return None
    if not _check_kind_spelling(document, kind, findings):
        return None
    group, versions = _CONFIG_KINDS[kind]
    version = version_of(document)
    place = document.place_of("apiVersion")
    if version not in versions:
        choices = " or ".join(f"{group}/{supported}" for supported in versions)
        findings.error(place, f"{kind} has no version {quoted(version)}; use {choices}")
        return None
    if document["apiVersion"] != f"{group}/{version}":
        findings.warning(place, f"{kind} belongs to the group {group}; write {group}/{version}")
        document["apiVersion"] = f"{group}/{version}"
    by_kind = {"Cluster": documents.clusters, "NodeOverlay": documents.overlays, "CapacityBuffer": documents.buffers}
    return by_kind.get(kind, documents.pools if group == POOL_GROUP else documents.classes)


def _check_kind_spelling(document: Map, kind: str, findings: Findings) -> bool:
    """Returns whether the document's kind is `kind`, ignoring case. Wrong case is corrected, with a warning."""
    written = document["kind"]
    if written.lower() != kind.lower():
        findings.error(document.place_of("kind"), f"{quoted(written)} is unknown; did you mean {kind}?")
        return False
    if written != kind:
        findings.warning(document.place_of("kind"), f"{written} is read as {kind}; write it that way")
        document["kind"] = kind
    return True
