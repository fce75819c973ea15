"""The calls that Joiner makes to Kubernetes. `rbac.yaml` and `grants` allow exactly these."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from joiner.kube import decode, wire
from joiner.kube.transport import KubeError, Transport
from joiner.model.clock import rfc3339
from joiner.model.config.headroom import PodTemplate
from joiner.model.k8s.labels import FINALIZER
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import Taint

PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
UNBOUND = {"fieldSelector": "spec.nodeName="}

_VOLUME_CLAIMS = "/api/v1/persistentvolumeclaims"
_PAGE_SIZE = 500
_CONFLICT_ATTEMPTS = 5

Item = TypeVar("Item")


class KubeApi:
    """Reads are consistent unless they say otherwise, and complete or an error.

    `on_page` runs between the pages of a long one.
    """

    def __init__(self, transport: Transport, on_page: Callable[[], None] = lambda: None) -> None:
        self._transport, self._on_page = transport, on_page

    def pods(self) -> list[Pod]:
        return decode.pods(self._list(PODS, wire.Pod))

    def unbound_pods(self) -> list[Pod]:
        return decode.pods(self._list(PODS, wire.Pod, UNBOUND))

    def recent_unbound_pods(self) -> list[Pod]:
        """From the API server's cache, which is far quicker and may lag. Nothing that must be right may rest on it."""
        path = f"{PODS}?{urlencode(UNBOUND | {'resourceVersion': '0'})}"
        return decode.pods(self._get(path, wire.Page[wire.Pod]).items)

    def pods_labelled(self, namespace: str, key: str, value: str) -> list[Pod]:
        query = {"labelSelector": f"{key}={value}"}
        return decode.pods(self._list(f"/api/v1/namespaces/{namespace}/pods", wire.Pod, query))

    def template(self, namespace: str, kind: str, name: str) -> PodTemplate:
        path = f"namespaces/{namespace}/{kind.lower()}s/{name}"
        if kind == "PodTemplate":
            return decode.template(self._get(f"/api/v1/{path}", wire.PodTemplate).as_workload())
        return decode.template(self._get(f"/apis/apps/v1/{path}", wire.Workload))

    def pods_bound_for(self, node: str) -> list[Pod]:
        """Unbound pods whose volume is being provisioned for this node."""
        waiting = [pod for pod in self.unbound_pods() if pod.volume_claims]
        claims = self._list(_VOLUME_CLAIMS, wire.VolumeClaim) if waiting else ()
        pinned = {
            (c.metadata.namespace, c.metadata.name) for c in claims if c.metadata.annotations.selected_node == node
        }
        return [pod for pod in waiting if any((pod.namespace, claim) in pinned for claim in pod.volume_claims)]

    def nodes(self) -> list[Node]:
        return [decode.node(each) for each in self._list(NODES, wire.Node)]

    def node(self, name: str, instance_id: str) -> Node | None:
        source = self._node(name)
        return node if source and (node := decode.node(source)).instance_id == instance_id else None

    def node_and_pods(self, name: str, instance_id: str) -> tuple[Node | None, list[Pod]]:
        """Neither, where the name now belongs to another instance, as happens when an address is reused."""
        source = self._node(name)
        node = decode.node(source) if source else None
        if not name or (node and node.instance_id != instance_id):
            return None, []
        pods = self._list(PODS, wire.Pod, {"fieldSelector": f"spec.nodeName={name}"})
        return node, [decode.pod(each) for each in pods]

    def daemon_sets(self) -> list[DaemonSet]:
        return [decode.daemon_set(each) for each in self._list("/apis/apps/v1/daemonsets", wire.Workload)]

    def pod_budgets(self) -> list[PodDisruptionBudget]:
        return [decode.pod_budget(each) for each in self._list("/apis/policy/v1/poddisruptionbudgets", wire.PodBudget)]

    def volumes_to_detach(self, nodes: Collection[str], staying: Sequence[Pod]) -> list[str]:
        """Those attached to the nodes, except for the pods that stay there to the end."""
        attachments = self._list("/apis/storage.k8s.io/v1/volumeattachments", wire.VolumeAttachment)
        attached = {each.spec.source.persistent_volume_name for each in attachments if each.spec.node_name in nodes}
        used = {key for pod in staying for key in pod.volume_keys}
        for claim in self._list(_VOLUME_CLAIMS, wire.VolumeClaim) if attached and used else ():
            if f"{claim.metadata.namespace}/{claim.metadata.name}" in used:
                attached.discard(claim.spec.volume_name)
        return sorted(attached - {""})

    def storage(self) -> Storage:
        return decode.storage(
            self._list(_VOLUME_CLAIMS, wire.VolumeClaim),
            self._list("/api/v1/persistentvolumes", wire.PersistentVolume),
            self._list("/apis/storage.k8s.io/v1/storageclasses", wire.StorageClass),
            self._list("/apis/storage.k8s.io/v1/csinodes", wire.CsiNode),
        )

    def namespaces(self) -> dict[str, dict[str, str]]:
        return {each.metadata.name: each.metadata.labels for each in self._list("/api/v1/namespaces", wire.Namespace)}

    def pages(self, path: str, kind: type[Item], query: Mapping[str, str]) -> Iterator[wire.Page[Item]]:
        position: dict[str, str] = {}
        while True:
            url = f"{path}?{urlencode({**query, 'limit': _PAGE_SIZE, **position})}"
            page = self._get(url, wire.Page[kind])  # type: ignore[valid-type]
            yield page
            if not page.metadata.next_page:
                return
            position = {"continue": page.metadata.next_page}
            self._on_page()

    def update_node(
        self,
        name: str,
        instance_id: str,
        *,
        labels: Mapping[str, str | None] | None = None,
        annotations: Mapping[str, str] | None = None,
        add: Sequence[Taint] = (),
        remove: Sequence[Taint] = (),
        finalizer: bool | None = None,
    ) -> Node | None:
        """None if the node has gone. A label set to None is removed; `finalizer` adds or removes Joiner's."""
        for attempt in range(1, _CONFLICT_ATTEMPTS + 1):
            current = self._node(name)
            if current is None or decode.node(current).instance_id != instance_id:
                return None
            kept = [each for each in current.spec.taints if not any(map(decode.taint(each).same_as, remove))]
            kept += [
                wire.Taint(t.key, t.effect, t.value) for t in add if not any(t.same_as(decode.taint(k)) for k in kept)
            ]
            # Lists are replaced as a whole, so the version guards against losing someone else's entries.
            metadata: dict[str, object] = {"resourceVersion": current.metadata.resource_version}
            others = [each for each in current.metadata.finalizers if each != FINALIZER]
            if finalizer is False or (finalizer and not current.metadata.deletion_timestamp):
                metadata["finalizers"] = [*others, FINALIZER] if finalizer else others
            patch = {
                "metadata": metadata | {"labels": dict(labels or {}), "annotations": dict(annotations or {})},
                "spec": {"taints": msgspec.to_builtins(kept)},
            }
            try:
                return decode.node(parse(self._transport.request("PATCH", f"{NODES}/{name}", patch), wire.Node))
            except KubeError as error:
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND) or attempt == _CONFLICT_ATTEMPTS:
                    raise
        return None

    def delete_node(self, node: Node) -> None:
        if node.has_finalizer:
            self.update_node(node.name, node.instance_id, finalizer=False)
        self._unless_gone("DELETE", f"{NODES}/{node.name}", {"preconditions": {"uid": node.uid}})

    def evict(self, pod: Pod) -> bool:
        """False if it had already gone. Raises where a PodDisruptionBudget refuses."""
        # Kubernetes charges the budget before it checks the uid, so evicting a successor of the same name by mistake
        # would block the budget for two minutes. A dry run checks the uid and charges nothing.
        for options in [{"dryRun": ["All"]}, {}] if pod.owner_kind == "StatefulSet" else [{}]:
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": pod.name, "namespace": pod.namespace},
                "deleteOptions": {"preconditions": {"uid": pod.uid}, **options},
            }
            if not self._unless_gone("POST", f"{pod_path(pod)}/eviction", eviction):
                return False
        return True

    def delete_pod(self, pod: Pod, grace_seconds: int) -> None:
        options = {"gracePeriodSeconds": grace_seconds, "preconditions": {"uid": pod.uid}}
        self._unless_gone("DELETE", pod_path(pod), options)

    def apply_rbac(self, document: dict[str, Any]) -> None:
        """For the setup function, which has rights of its own."""
        path = f"/apis/{document['apiVersion']}/{document['kind'].lower()}s"
        if not self.create_if_absent(path, document):
            self._transport.request("PATCH", f"{path}/{document['metadata']['name']}", document)

    def create_if_absent(self, path: str, document: dict[str, Any]) -> bool:
        return self._unless_gone("POST", path, document)

    def announce(self, about: Pod | Node, reason: str, message: str, now: float, warning: bool = False) -> None:
        """Creates a Kubernetes Event. Its name follows from its content, so saying the same thing twice makes one."""
        subject = {"apiVersion": "v1", "kind": type(about).__name__, "name": about.name, "uid": about.uid}
        if isinstance(about, Pod):
            subject["namespace"] = about.namespace
        digest = hashlib.sha256(f"{about.uid}/{reason}/{message}".encode()).hexdigest()[:16]
        event = {
            "metadata": {"name": f"{about.name[:200].rstrip('.-')}.{digest}"},
            "involvedObject": subject,
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "joiner"},
            "firstTimestamp": rfc3339(now),
            "lastTimestamp": rfc3339(now),
            "count": 1,
        }
        self._unless_gone("POST", f"/api/v1/namespaces/{subject.get('namespace', 'default')}/events", event)

    def _node(self, name: str) -> wire.Node | None:
        if not name:
            return None
        try:
            return self._get(f"{NODES}/{name}", wire.Node)
        except KubeError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def _list(self, path: str, kind: type[Item], query: Mapping[str, str] | None = None) -> Iterator[Item]:
        return (item for page in self.pages(path, kind, query or {}) for item in page.items)

    def _get(self, path: str, kind: type[Item]) -> Item:
        return parse(self._transport.request("GET", path), kind)

    def _unless_gone(self, method: str, path: str, body: object) -> bool:
        """A conflict means that the name belongs to a successor, or that the Event exists."""
        try:
            self._transport.request(method, path, body)
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            return False
        return True


def parse(body: bytes, kind: type[Item]) -> Item:
    try:
        item: Item = _decoder(kind).decode(body)  # type: ignore[arg-type]
    except msgspec.DecodeError as error:
        raise KubeError(0, f"unreadable answer: {error}") from None
    return item


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=wire.decode_quantity)


def pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
