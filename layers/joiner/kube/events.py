"""The Kubernetes Events that Joiner posts about pods, nodes and the objects that it cannot read."""

import hashlib
from typing import Any

from joiner.model.clock import rfc3339
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.unreadable import UnreadableObject

_MAX_EVENT_MESSAGE_LENGTH = 1024
_MAX_EVENT_PREFIX_LENGTH = 200  # a name has at most 253 characters, and an Event's name ends with a digest

EventSubject = Pod | Node | DaemonSet | PodDisruptionBudget | UnreadableObject
# The kinds of Event subjects that are not in the core group.
_API_VERSIONS = {
    "DaemonSet": "apps/v1",
    "PodDisruptionBudget": "policy/v1",
    "StorageClass": "storage.k8s.io/v1",
    "CSINode": "storage.k8s.io/v1",
}


def document(about: EventSubject, reason: str, message: str, now: float, is_warning: bool) -> dict[str, Any]:
    """Returns an Event. Its name is derived from its content, so repeating a message creates no second Event."""
    # The model's class names are also the Kubernetes kinds.
    kind = about.kind if isinstance(about, UnreadableObject) else type(about).__name__
    subject = {"apiVersion": _API_VERSIONS.get(kind, "v1"), "kind": kind, "name": about.name, "uid": about.uid}
    if not isinstance(about, Node) and about.namespace:
        subject["namespace"] = about.namespace
    prefix = about.name[:_MAX_EVENT_PREFIX_LENGTH].rstrip(".-")
    digest = hashlib.sha256(f"{about.uid}/{reason}/{message}".encode()).hexdigest()[:16]
    return {
        "metadata": {"name": f"{prefix}.{digest}"},
        "involvedObject": subject,
        "type": "Warning" if is_warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_EVENT_MESSAGE_LENGTH],
        "source": {"component": "joiner"},
        "firstTimestamp": rfc3339(now),
        "lastTimestamp": rfc3339(now),
        "count": 1,
    }
