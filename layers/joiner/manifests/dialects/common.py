"""What the conversions to v1 share."""

import re
from collections.abc import Iterable

from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.tree import Map

_SERVER_FIELDS = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "selfLink", "managedFields", "finalizers"),
    *("ownerReferences", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_SERVER_ANNOTATIONS = re.compile(r"kubectl\.kubernetes\.io/last-applied-configuration|karpenter\.[a-z0-9.]+/.*-hash.*")
_DAYS = re.compile(r"([0-9]{1,5})d(?:([0-9]{1,5})h)?((?:[0-9]+[ms])*)")


def strip_export(document: Map, findings: Findings) -> None:
    """Removes what the API server and Karpenter add to an object that `kubectl get` prints."""
    metadata = document.at("metadata")
    if document.get("status"):
        findings.note(document.where("status"), "is what Karpenter last reported, and is not read")
    if metadata.get("namespace"):
        findings.note(metadata.where("namespace"), f"has no effect, as {document['kind']} has no namespace")
    document.pop("status", None)
    for name in (*_SERVER_FIELDS, "namespace"):
        metadata.pop(name, None)
    annotations = metadata.at("annotations")
    for name in [name for name in annotations if _SERVER_ANNOTATIONS.fullmatch(name)]:
        del annotations[name]
    if metadata.get("annotations") == {}:
        del metadata["annotations"]


def refuse_unknown(source: Map, known: Iterable[str], findings: Findings) -> None:
    """For the parts of a legacy document that have no counterpart for the v1 schema to check."""
    choices = list(known)
    for key in [key for key in source if key not in choices]:
        fix = did_you_mean(key, choices) or f"; remove it, or use one of {', '.join(choices)}"
        findings.error(source.where(key), f"unknown field{fix}")
        del source[key]


def require_mapping(parent: Map, key: str, findings: Findings) -> Map:
    if parent.get(key) is not None and not isinstance(parent[key], Map):
        findings.error(parent.where(key), "write a mapping of fields here")
    return parent.at(key)


def relocate(source: Map, key: str, target: Map, home: str, findings: Findings, warn: bool = True) -> None:
    """Moves a field that was written in the wrong place, unless the right place says otherwise."""
    if source.get(key) is None:
        source.pop(key, None)
    elif target.get(key) not in (None, source[key]):
        findings.error(source.where(key), f"is also set under {home}, differently; keep only that one")
        del source[key]
    else:
        if warn:
            findings.warning(source.where(key), f"belongs under {home}, and is read as if it were there; move it")
        source.move(key, target)


def repair_duration(holder: Map, key: str, findings: Findings) -> None:
    text = holder.text(key)
    if match := _DAYS.fullmatch(text):
        fixed = f"{int(match[1]) * 24 + int(match[2] or 0)}h{match[3]}"
    elif text == "0":
        fixed = "0s"
    elif text.lower() == "never" and text != "Never":
        fixed = "Never"
    else:
        return
    findings.warning(holder.where(key), f"{text} is read as {fixed}; write it that way")
    holder.put(key, fixed)
