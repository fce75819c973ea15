"""Edits to a document's fields that the conversions to v1 share. Each changes the tree in place."""

import re
from collections.abc import Sequence

from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.tree import Map
from joiner.model.k8s.quantities import DURATION_PATTERN, parse_duration

_SERVER_METADATA = (
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "selfLink",
    "managedFields",
    "finalizers",
    "ownerReferences",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
)
_SERVER_ANNOTATIONS = re.compile(r"kubectl\.kubernetes\.io/last-applied-configuration|karpenter\.[a-z0-9.]+/.*-hash.*")


def strip_server_fields(document: Map, findings: Findings) -> None:
    """Removes what the API server and Karpenter add to an object that `kubectl get` prints, and any namespace."""
    metadata = document.at("metadata")
    if document.get("status"):
        findings.note(document.place_of("status"), "is what Karpenter last reported, and is not read")
    if metadata.get("namespace"):
        findings.note(metadata.place_of("namespace"), f"has no effect, as {document['kind']} has no namespace")
    document.pop("status", None)
    for name in (*_SERVER_METADATA, "namespace"):
        metadata.pop(name, None)
    annotations = metadata.at("annotations")
    for name in list(annotations):
        if _SERVER_ANNOTATIONS.fullmatch(name):
            del annotations[name]
    if metadata.get("annotations") == {}:
        del metadata["annotations"]


def refuse_unknown_fields(mapping: Map, valid_fields: Sequence[str], findings: Findings) -> None:
    """Reports and removes the unknown fields in a part of a legacy document that the v1 schema will not see."""
    for key in list(mapping):
        if key not in valid_fields:
            fix = did_you_mean(key, valid_fields) or f"; remove it, or use one of {', '.join(valid_fields)}"
            findings.error(mapping.place_of(key), f"unknown field{fix}")
            del mapping[key]


def require_mapping(parent: Map, key: str, findings: Findings) -> Map:
    """Returns `parent.at(key)`, and reports an error if the field is set to anything but a mapping."""
    if parent.get(key) is not None and not isinstance(parent[key], Map):
        findings.error(parent.place_of(key), "write a mapping of fields here")
    return parent.at(key)


def relocate(source: Map, key: str, target: Map, target_path: str, findings: Findings, warn: bool = True) -> None:
    """Moves a misplaced field from `source` to `target`. It is an error if `target` has a different value."""
    if source.get(key) is None:
        source.pop(key, None)
    elif target.get(key) not in (None, source[key]):
        findings.error(source.place_of(key), f"is also set under {target_path}, differently; keep only that one")
        del source[key]
    else:
        if warn:
            message = f"belongs under {target_path}, and is read as if it were there; move it"
            findings.warning(source.place_of(key), message)
        source.move(key, target)


def repair_duration(parent: Map, key: str, findings: Findings) -> None:
    """Rewrites, with a warning, a duration that Karpenter would refuse: 30d as 720h, 0 as 0s, and never as Never."""
    text = parent.text(key)
    if "d" in text and re.fullmatch(DURATION_PATTERN, text):
        hours, seconds = divmod(round(parse_duration(text)), 3600)
        minutes, seconds = divmod(seconds, 60)
        repaired = f"{hours}h" + (f"{minutes}m" if minutes else "") + (f"{seconds}s" if seconds else "")
    elif text == "0":
        repaired = "0s"
    elif text.lower() == "never" and text != "Never":
        repaired = "Never"
    else:
        return
    findings.warning(parent.place_of(key), f"{text} is read as {repaired}; write it that way")
    parent.put(key, repaired)
