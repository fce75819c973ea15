"""Reads a cluster's objects and pools, through a kubeconfig or from a `kubectl get` dump. It only reads."""

import json
from collections import defaultdict
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import yaml
from kubernetes import config as kubeconfig
from kubernetes.client import Configuration

from joiner.kube import karpenter, pod_groups, resource_claims
from joiner.kube.api import KubeApi, Namespaces
from joiner.kube.karpenter import Object
from joiner.kube.transport import ConfiguredTransport, KubeError, Stream, Transport
from joiner.manifests.batch_objects import BatchObjects
from joiner.manifests.objects import Objects
from joiner.model.k8s.devices import DeviceObjects
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.storage import Storage
from joiner.planning.gangs import members
from joiner_cli.deployed import CommandError

_POOL_KINDS = {karpenter.NODE_POOLS: "NodePools", karpenter.NODE_CLASSES: "EC2NodeClasses"}


class ClusterContents(NamedTuple):
    """What was read from a cluster or a dump."""

    objects: Objects
    manifests: list[Object]  # the NodePools and EC2NodeClasses
    notes: list[str]  # for the user, on what could not be read
    aws_node: list[Object]  # the VPC CNI's DaemonSet, if the cluster has it


def _unreadable(objects: Objects, namespaces: Namespaces) -> list[str]:
    """Returns the name of each object that could not be decoded in full, with the reason."""
    sources: list[Pod | Node | DaemonSet | PodDisruptionBudget] = [
        *objects.pods,
        *objects.nodes,
        *objects.daemon_sets,
        *objects.pod_budgets,
    ]
    problems = [f"{source.name}: {source.unreadable}" for source in sources if source.unreadable]
    others = (*objects.storage.unreadable, *namespaces.unreadable)
    return problems + [f"{other.name}: {other.problem}" for other in others]


def read(transport: Transport) -> ClusterContents:
    """Lists what a plan needs. If the credentials may not list Karpenter's kinds, that is only noted."""
    kube = KubeApi(transport)
    manifests: list[Object] = []
    notes = []
    for kind, name in _POOL_KINDS.items():
        try:
            manifests += karpenter.list_objects(transport, kind) or []
        except KubeError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            notes.append(f"These credentials may not list {name}, so any that the cluster has were not read.")
    nodes = tuple(kube.nodes())
    pods = tuple(kube.pods())
    storage = kube.storage() if any(pod.volume_claims for pod in pods) else Storage()
    namespaces = kube.namespaces()
    devices = resource_claims.read(kube) if any(pod.resource_claims for pod in pods) else DeviceObjects()
    batch = BatchObjects(devices, tuple(pod_groups.read(transport, members.refs_in(pods))))
    objects = Objects(
        pods, nodes, tuple(kube.daemon_sets()), storage, namespaces.labels, tuple(kube.pod_budgets()), batch=batch
    )
    if problems := _unreadable(objects, namespaces):
        if isinstance(transport, Dump):  # a file can be corrected
            raise KubeError(0, problems[0])
        notes.append(f"{len(problems)} object(s) could be read only in part, such as {problems[0]}.")
    return ClusterContents(objects, [manifest | {"status": None} for manifest in manifests], notes, _aws_node(kube))


def _aws_node(kube: KubeApi) -> list[Object]:
    daemon_sets = kube.items("/apis/apps/v1/namespaces/kube-system/daemonsets", Object)
    return [item | {"kind": "DaemonSet"} for item in daemon_sets if item["metadata"].get("name") == "aws-node"]


def from_kubeconfig(path: str | None, context: str | None) -> tuple[Transport, str]:
    """Returns a transport for a kubeconfig's context, and the context's name (of an ARN, only the last part)."""
    configuration = Configuration()
    try:
        if context is None:
            _, current = kubeconfig.list_kube_config_contexts(path)
            context = current["name"]
        kubeconfig.load_kube_config(path, context, configuration, persist_config=False)
    except (kubeconfig.ConfigException, OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        # A YAML error quotes the file, and so might print a secret.
        reason = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error
        raise CommandError(
            f"cannot use {path or 'the kubeconfig'}: {reason}; check --kubeconfig and --context, "
            "or give a file from kubectl get"
        ) from None
    return ConfiguredTransport(configuration), context.rpartition("/")[2]


class _Metadata(msgspec.Struct):
    uid: str


class _Header(msgspec.Struct):
    """The fields by which a dump's items are indexed. An object written by hand has no uid."""

    kind: str
    metadata: _Metadata


class _List(msgspec.Struct):
    items: list[msgspec.Raw]


class Dump:
    """A Transport that answers list requests from the output of `kubectl get -o json`.

    A dump can be far larger than the manifest reader accepts, so it is decoded as the API server's responses are.
    """

    def __init__(self) -> None:
        self._by_plural: dict[str, dict[str, msgspec.Raw]] = defaultdict(dict)  # then by uid

    def try_add(self, data: bytes) -> bool:
        """Adds the objects in `data` if it is a dump with at least one item, and returns whether it is."""
        try:
            items = msgspec.json.decode(data, type=_List).items
            headers = [msgspec.json.decode(item, type=_Header) for item in items]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return False  # the manifest reader says what is wrong with the data
        for header, item in zip(headers, items, strict=True):
            plural = header.kind.lower() + ("es" if header.kind.endswith("s") else "s")
            self._by_plural[plural][header.metadata.uid] = item
        return bool(items)

    def try_add_file(self, path: str) -> bool:
        """As `try_add`, for a file. A folder or an unreadable file is not a dump."""
        try:
            return Path(path).is_file() and self.try_add(Path(path).read_bytes())
        except OSError:
            return False

    def __bool__(self) -> bool:
        return any(self._by_plural.values())

    def request(self, method: str, path: str, body: object = None) -> bytes:
        plural = urlsplit(path).path.rpartition("/")[2]
        items = self._by_plural[plural]
        return msgspec.json.encode({"metadata": {}, "items": list(items.values())})

    def stream(self, path: str) -> Stream:
        raise KubeError(0, "a file cannot be watched")


def as_list_json(manifests: list[Any]) -> str:
    """Returns the manifests as the JSON text of a Kubernetes List."""
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, indent=1, ensure_ascii=False)
