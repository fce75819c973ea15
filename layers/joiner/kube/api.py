"""The calls that Joiner makes to the Kubernetes API.

`rbac.yaml`, `rbac_bind.yaml` and `namespace_rbac` grant the rights for these calls.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec

from joiner.kube import decode, decode_storage, events, wire
from joiner.kube.parsing import parse as parse
from joiner.kube.parsing import parse_object, parse_page
from joiner.kube.transport import KubeError, Transport
from joiner.model.clock import rfc3339
from joiner.model.config.headroom import PodTemplate
from joiner.model.k8s.labels import DELETION_COST, FINALIZER, HELD_UNTIL
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import CORDONED, Taint
from joiner.model.k8s.unreadable import UnreadableObject

PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
UNBOUND = {"fieldSelector": "spec.nodeName="}  # the query for pods that are not bound to a node

_VOLUME_CLAIMS = "/api/v1/persistentvolumeclaims"
_PAGE_SIZE = 500
_CONFLICT_ATTEMPTS = 5
_LIST_ATTEMPTS = 3

Item = TypeVar("Item")
Result = TypeVar("Result")


class Namespaces(NamedTuple):
    """The cluster's namespaces."""

    labels: dict[str, dict[str, str]]  # by name
    unreadable: tuple[UnreadableObject, ...]


class KubeApi:
    """Reads and changes Kubernetes objects, in the model's types.

    Reads are consistent unless their docstring says otherwise. A list is complete, or KubeError is raised. `on_page` is
    called between the pages of a long list, so that the caller can renew the lease.

    Methods that take a node's name also take its instance id. A Node is named after its IP address, so the name passes
    to another instance when the address is reused.
    """

    def __init__(self, transport: Transport, on_page: Callable[[], None] = lambda: None) -> None:
        self._transport = transport
        self._on_page = on_page

    def pods(self) -> list[Pod]:
        return self.pods_and_version({})[0]

    def unbound_pods(self) -> list[Pod]:
        return self.pods_and_version(UNBOUND)[0]

    def pods_and_version(self, query: Mapping[str, str]) -> tuple[list[Pod], str]:
        """Returns the pods that the query selects, and the list's resourceVersion."""
        return self._read_list(PODS, wire.Pod, query, decode.pods)

    def cached_unbound_pods(self) -> list[Pod]:
        """Returns the unbound pods from the API server's watch cache.

        This is far quicker than a consistent read, but may lag, so correctness must never depend on the result.
        """
        path = f"{PODS}?{urlencode(UNBOUND | {'resourceVersion': '0'})}"
        return decode.pods(parse_page(self._transport.request("GET", path), wire.Pod).items)

    def pods_with_label(self, namespace: str, key: str, value: str) -> list[Pod]:
        query = {"labelSelector": f"{key}={value}"}
        return decode.pods(self.items(f"/api/v1/namespaces/{namespace}/pods", wire.Pod, query))

    def template(self, namespace: str, kind: str, name: str) -> PodTemplate:
        """Returns the pod template of a PodTemplate object, or of a workload in the apps group."""
        path = f"namespaces/{namespace}/{kind.lower()}s/{name}"
        if kind == "PodTemplate":
            return decode.template(self._get(f"/api/v1/{path}", wire.PodTemplate).as_workload())
        return decode.template(self._get(f"/apis/apps/v1/{path}", wire.Workload))

    def pods_about_to_bind(self, node: str) -> list[Pod]:
        """Returns the unbound pods that are about to bind to the node.

        Those are the pods that kube-scheduler has nominated to it, or whose volume is being provisioned there.
        """
        unbound = self.unbound_pods()
        nominated = [pod for pod in unbound if pod.nominated_node == node]
        pods = [pod for pod in unbound if pod.volume_claims and pod.nominated_node != node]
        if not pods:
            return nominated
        claims_for_node = {
            (volume_claim.metadata.namespace, volume_claim.metadata.name)
            for volume_claim in self.items(_VOLUME_CLAIMS, wire.VolumeClaim)
            if volume_claim.metadata.annotations.selected_node == node
        }
        provisioning = [
            pod for pod in pods if any((pod.namespace, name) in claims_for_node for name in pod.volume_claims)
        ]
        return nominated + provisioning

    def nodes(self) -> list[Node]:
        return self._read_list(NODES, wire.Node, {}, lambda sources: list(map(decode.node, sources)))[0]

    def node(self, name: str, instance_id: str) -> Node | None:
        """Returns the Node, or None if there is no Node of this name for this instance."""
        source = self._get_node(name)
        if source is None:
            return None
        node = decode.node(source)
        return node if node.instance_id == instance_id else None

    def node_and_pods(self, name: str, instance_id: str) -> tuple[Node | None, list[Pod]]:
        """Returns the Node, if it exists, and the pods that are bound to its name.

        Returns no Node and no pods if the name is empty, or now belongs to another instance.
        """
        if not name:
            return None, []
        source = self._get_node(name)
        node = decode.node(source) if source else None
        if node and node.instance_id != instance_id:
            return None, []
        pods = self.items(PODS, wire.Pod, {"fieldSelector": f"spec.nodeName={name}"})
        return node, [decode.pod(pod) for pod in pods]

    def daemon_sets(self) -> list[DaemonSet]:
        return [decode.daemon_set(source) for source in self.items("/apis/apps/v1/daemonsets", wire.Workload)]

    def pod_budgets(self) -> list[PodDisruptionBudget]:
        sources = self.items("/apis/policy/v1/poddisruptionbudgets", wire.PodDisruptionBudget)
        return [decode.pod_budget(source) for source in sources]

    def volumes_to_detach(self, nodes: Collection[str], staying: Sequence[Pod]) -> list[str]:
        """Returns the names of the PersistentVolumes that are still attached to the nodes.

        Leaves out the volumes of the `staying` pods, which run until their node is terminated.
        """
        attached = {
            attachment.spec.source.persistent_volume_name
            for attachment in self.items("/apis/storage.k8s.io/v1/volumeattachments", wire.VolumeAttachment)
            if attachment.spec.node_name in nodes
        }
        claims_in_use = {key for pod in staying for key in pod.volume_keys}
        if attached and claims_in_use:
            for volume_claim in self.items(_VOLUME_CLAIMS, wire.VolumeClaim):
                if f"{volume_claim.metadata.namespace}/{volume_claim.metadata.name}" in claims_in_use:
                    attached.discard(volume_claim.spec.volume_name)
        return sorted(attached - {""})  # an inline volume's attachment names no PersistentVolume

    def storage(self) -> Storage:
        """Returns the cluster's PersistentVolumeClaims, PersistentVolumes, StorageClasses and CSI attach limits."""
        return decode_storage.storage(
            self.items(_VOLUME_CLAIMS, wire.VolumeClaim),
            self.items("/api/v1/persistentvolumes", wire.PersistentVolume),
            self.items("/apis/storage.k8s.io/v1/storageclasses", wire.StorageClass),
            self.items("/apis/storage.k8s.io/v1/csinodes", wire.CsiNode),
        )

    def namespaces(self) -> Namespaces:
        objects = [namespace.metadata for namespace in self.items("/api/v1/namespaces", wire.Namespace)]
        labels = {metadata.name: metadata.labels for metadata in objects}
        return Namespaces(labels, decode.unreadable("Namespace", objects))

    def items(self, path: str, item_type: type[Item], query: Mapping[str, str] | None = None) -> list[Item]:
        """Returns every item of a list."""
        return self._read_list(path, item_type, query or {}, list)[0]

    def pages(self, path: str, item_type: type[Item], query: Mapping[str, str]) -> Iterator[wire.Page[Item]]:
        """Yields the pages of a list. Each page is requested only when the caller reaches it."""
        continuation: dict[str, str] = {}
        while True:
            url = f"{path}?{urlencode({**query, 'limit': _PAGE_SIZE, **continuation})}"
            page = parse_page(self._transport.request("GET", url), item_type)
            yield page
            if not page.metadata.next_page:
                return
            continuation = {"continue": page.metadata.next_page}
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
        hold_until: float | None = None,
        lifts_hold: bool = False,
    ) -> Node | None:
        """Patches a Node, and returns the result, or None if the Node has gone. Retries after a conflict.

        A label that is set to None is removed. `add` and `remove` are taints. `finalizer` adds Joiner's finalizer if
        True, and removes that finalizer if False. `hold_until` cordons the Node and annotates it with that deadline.
        `lifts_hold` undoes both, if the Node has the annotation.
        """
        for attempt in range(1, _CONFLICT_ATTEMPTS + 1):
            current = self._get_node(name)
            if current is None or decode.node(current).instance_id != instance_id:
                return None
            # A merge patch replaces a list whole, so the version guards against losing another writer's entries.
            metadata: dict[str, object] = {"resourceVersion": current.metadata.resource_version}
            other_finalizers = [entry for entry in current.metadata.finalizers if entry != FINALIZER]
            if finalizer is False:
                metadata["finalizers"] = other_finalizers
            elif finalizer and not current.metadata.deletion_timestamp:  # no finalizer can be added during deletion
                metadata["finalizers"] = [*other_finalizers, FINALIZER]
            new_annotations: dict[str, str | None] = dict(annotations or {})
            spec: dict[str, object] = {}
            taints = _updated_taints(current.spec.taints, add, remove)
            if hold_until is not None:
                new_annotations[HELD_UNTIL], spec["unschedulable"] = rfc3339(hold_until), True
            elif lifts_hold and current.metadata.annotations.held_until:
                new_annotations[HELD_UNTIL], spec["unschedulable"] = None, None
                taints = _updated_taints(taints, (), [CORDONED])  # which Kubernetes would do a moment later
            patch = {
                "metadata": metadata | {"labels": dict(labels or {}), "annotations": new_annotations},
                "spec": spec | {"taints": msgspec.to_builtins(taints)},
            }
            try:
                return decode.node(parse_object(self._transport.request("PATCH", f"{NODES}/{name}", patch), wire.Node))
            except KubeError as error:
                node_has_changed = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
                if not node_has_changed or attempt == _CONFLICT_ATTEMPTS:
                    raise
        return None

    def delete_node(self, node: Node) -> None:
        """Removes Joiner's finalizer and deletes the Node. A newer Node of the same name is not deleted."""
        if node.has_finalizer:
            self.update_node(node.name, node.instance_id, finalizer=False)
        self._try_request("DELETE", f"{NODES}/{node.name}", {"preconditions": {"uid": node.uid}})

    def bind(self, pod: Pod, node: str) -> bool:
        """Binds the pod to the node. Returns False if the pod has gone, or has a node already."""
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "target": {"apiVersion": "v1", "kind": "Node", "name": node},
        }
        return self._try_request("POST", f"{pod_path(pod)}/binding", binding)

    def evict(self, pod: Pod) -> bool:
        """Evicts the pod, or returns False if the pod has gone. Raises KubeError if a PodDisruptionBudget refuses."""
        # A StatefulSet's replacement pod has the same name. Kubernetes counts an eviction against the budget before it
        # checks the uid, so a request that reached the replacement would block the budget for two minutes. A dry run
        # checks the uid and leaves the budget untouched.
        if pod.owner_kind == "StatefulSet" and not self._post_eviction(pod, dry_run=True):
            return False
        return self._post_eviction(pod, dry_run=False)

    def delete_pod(self, pod: Pod, grace_seconds: int) -> None:
        """Deletes the pod, whatever its PodDisruptionBudget allows. A newer pod of the same name is not deleted."""
        options = {"gracePeriodSeconds": grace_seconds, "preconditions": {"uid": pod.uid}}
        self._try_request("DELETE", pod_path(pod), options)

    def set_deletion_cost(self, pod: Pod, cost: int) -> None:
        """Annotates the pod, unless it has gone. A cost of 0, which is the default, removes the annotation."""
        annotations = {DELETION_COST: str(cost) if cost else None}
        self._try_request("PATCH", pod_path(pod), {"metadata": {"uid": pod.uid, "annotations": annotations}})

    def apply_rbac(self, document: dict[str, Any]) -> None:
        """Creates or updates a ClusterRole or ClusterRoleBinding. Only the setup function has the rights for this."""
        path = _collection_path(document)
        if not self.create_if_absent(path, document):
            self._transport.request("PATCH", f"{path}/{document['metadata']['name']}", document)

    def delete_rbac(self, document: dict[str, Any]) -> None:
        """Deletes a ClusterRole or ClusterRoleBinding, if it exists."""
        self._try_request("DELETE", f"{_collection_path(document)}/{document['metadata']['name']}", None)

    def create_if_absent(self, path: str, document: dict[str, Any]) -> bool:
        """Posts the document to the collection at `path`, and returns whether an object was created."""
        return self._try_request("POST", path, document)

    def create_event(
        self, about: events.EventSubject, reason: str, message: str, now: float, warning: bool = False
    ) -> None:
        """Creates a Kubernetes Event about an object, unless the same one exists."""
        event = events.document(about, reason, message, now, warning)
        namespace = event["involvedObject"].get("namespace", "default")
        self.create_if_absent(f"/api/v1/namespaces/{namespace}/events", event)

    def _post_eviction(self, pod: Pod, dry_run: bool) -> bool:
        """Posts an Eviction, and returns False if the pod has gone."""
        options: dict[str, object] = {"preconditions": {"uid": pod.uid}}
        if dry_run:
            options["dryRun"] = ["All"]
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": options,
        }
        return self._try_request("POST", f"{pod_path(pod)}/eviction", eviction)

    def _get_node(self, name: str) -> wire.Node | None:
        if not name:
            return None
        try:
            return self._get(f"{NODES}/{name}", wire.Node)
        except KubeError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def _read_list(
        self, path: str, item_type: type[Item], query: Mapping[str, str], convert: Callable[[Iterable[Item]], Result]
    ) -> tuple[Result, str]:
        """Converts a list's items as they arrive, so that each page can be freed. Also returns its resourceVersion.

        Starts again if the list's version expires between two pages, as pages of two versions could miss an object.
        """
        attempts_left = _LIST_ATTEMPTS
        while True:
            try:
                pages = self.pages(path, item_type, query)
                first = next(pages)
                items = (item for page in chain([first], pages) for item in page.items)
                return convert(items), first.metadata.resource_version
            except KubeError as error:
                attempts_left -= 1
                if error.status != HTTPStatus.GONE or not attempts_left:
                    raise
            self._on_page()

    def _get(self, path: str, object_type: type[Item]) -> Item:
        return parse_object(self._transport.request("GET", path), object_type)

    def _try_request(self, method: str, path: str, body: object) -> bool:
        """Sends a request, and returns False instead of raising on Not Found or Conflict.

        A conflict means that the name now belongs to an object with another uid, or that the object to create exists.
        """
        try:
            self._transport.request(method, path, body)
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            return False
        return True


def pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"


def _collection_path(document: dict[str, Any]) -> str:
    return f"/apis/{document['apiVersion']}/{document['kind'].lower()}s"


def _updated_taints(current: Iterable[wire.Taint], add: Sequence[Taint], remove: Sequence[Taint]) -> list[wire.Taint]:
    """Returns a Node's taints without `remove` and with `add`. A taint that stays keeps its value and timeAdded."""
    kept = [source for source in current if not any(decode.taint(source).same_as(taint) for taint in remove)]
    missing = [taint for taint in add if not any(taint.same_as(decode.taint(source)) for source in kept)]
    return kept + [wire.Taint(taint.key, taint.effect, taint.value) for taint in missing]
