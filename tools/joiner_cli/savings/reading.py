"""A cluster's objects and pools, from a kubeconfig or from what `kubectl get` printed. It only ever lists."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import yaml
from kubernetes import config as kubeconfig
from kubernetes.client import Configuration

from joiner.kube import karpenter
from joiner.kube.api import KubeApi
from joiner.kube.karpenter import Object
from joiner.kube.transport import ConfiguredTransport, KubeError, Stream, Transport
from joiner.manifests.objects import Objects
from joiner.model.k8s.storage import Storage
from joiner_cli.deployed import CommandError

_POOL_KINDS = {karpenter.NODE_POOLS: "NodePools", karpenter.NODE_CLASSES: "EC2NodeClasses"}


class Reading(NamedTuple):
    objects: Objects
    manifests: list[Object]  # its NodePools and EC2NodeClasses
    notes: list[str]


def read(transport: Transport) -> Reading:
    kube, manifests, notes = KubeApi(transport), list[Object](), []
    for kind, name in _POOL_KINDS.items():
        try:
            manifests += karpenter.listed(transport, kind) or []
        except KubeError as error:
            if error.status != 403:
                raise
            notes.append(f"These credentials may not list {name}, so any that the cluster has were not read.")
    nodes, pods = tuple(kube.nodes()), tuple(kube.pods())
    storage = kube.storage() if any(pod.volume_claims for pod in pods) else Storage()
    whole = Objects(pods, nodes, tuple(kube.daemon_sets()), storage, kube.namespaces(), tuple(kube.pod_budgets()))
    return Reading(whole, [each | {"status": None} for each in manifests], notes)


def from_kubeconfig(path: str | None, context: str | None) -> tuple[Transport, str]:
    """With the context's name."""
    configuration = Configuration()
    try:
        current = kubeconfig.list_kube_config_contexts(path)[1]["name"] if context is None else context
        kubeconfig.load_kube_config(path, current, configuration, persist_config=False)
    except (kubeconfig.ConfigException, OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        why = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error  # which would quote a secret
        raise CommandError(
            f"cannot use {path or 'the kubeconfig'}: {why}; check --kubeconfig and --context, "
            "or give a file from kubectl get"
        ) from None
    return ConfiguredTransport(configuration), current.rpartition("/")[2]


class _Identity(msgspec.Struct):
    uid: str


class _Header(msgspec.Struct):
    kind: str
    metadata: _Identity


class _List(msgspec.Struct):
    items: list[msgspec.Raw]


class Dump:
    """Answers lists from JSON that a cluster printed, which can be far larger than the manifest reader takes."""

    def __init__(self) -> None:
        self._by_plural: dict[str, dict[str, msgspec.Raw]] = defaultdict(dict)

    def takes(self, data: bytes) -> bool:
        try:
            items = msgspec.json.decode(data, type=_List).items
            headers = [msgspec.json.decode(item, type=_Header) for item in items]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return False  # the manifest reader says what is wrong with it
        for header, item in zip(headers, items, strict=True):
            self._by_plural[header.kind.lower() + ("es" if header.kind.endswith("s") else "s")][header.metadata.uid] = (
                item
            )
        return bool(items)

    def takes_file(self, path: str) -> bool:
        try:
            return Path(path).is_file() and self.takes(Path(path).read_bytes())
        except OSError:
            return False

    def __bool__(self) -> bool:
        return any(self._by_plural.values())

    def request(self, method: str, path: str, body: object = None) -> bytes:
        items = self._by_plural[urlsplit(path).path.rpartition("/")[2]]
        return msgspec.json.encode({"metadata": {}, "items": list(items.values())})

    def stream(self, path: str) -> Stream:
        raise KubeError(0, "a file cannot be watched")


def as_text(manifests: list[Any]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, indent=1, ensure_ascii=False)
