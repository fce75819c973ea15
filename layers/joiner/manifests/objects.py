"""Kubernetes objects in files: pods, nodes, and the workloads that stand for pending pods."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from joiner.kube import decode, shapes, wire
from joiner.manifests import tree
from joiner.manifests.admission import Admission
from joiner.manifests.findings import Findings
from joiner.manifests.spelling import check_spelling
from joiner.manifests.tree import Map, Seq
from joiner.model.config.headroom import PodTemplate
from joiner.model.k8s.labels import SURGE
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.requirements import satisfied
from joiner.model.k8s.storage import EBS_DRIVER, Storage, StorageClass, VolumeClaim

WORKLOADS = ("Deployment", "ReplicaSet", "StatefulSet", "Job")
_STORAGE = ("PersistentVolumeClaim", "PersistentVolume", "StorageClass", "CSINode")
KINDS = (
    "Pod",
    "Node",
    "Namespace",
    "RuntimeClass",
    "PriorityClass",
    "DaemonSet",
    "PodDisruptionBudget",
    "PodTemplate",
    *WORKLOADS,
    *_STORAGE,
)
MAX_REPLICAS = 200_000


Wire = TypeVar("Wire")


@dataclass(frozen=True)
class Objects:
    pods: tuple[Pod, ...] = ()
    nodes: tuple[Node, ...] = ()
    daemon_sets: tuple[DaemonSet, ...] = ()
    storage: Storage = field(default_factory=Storage)
    namespaces: dict[str, dict[str, str]] = field(default_factory=dict)
    pod_budgets: tuple[PodDisruptionBudget, ...] = ()
    templates: dict[str, PodTemplate] = field(default_factory=dict)  # that a CapacityBuffer could refer to


def read(documents: Sequence[Map], findings: Findings) -> Objects:
    def of_kind(kind: str, schema: type[Wire]) -> Iterator[tuple[Map, Wire]]:
        decoded = ((each, _decode(each, schema, findings)) for each in documents if each["kind"] == kind)
        return ((document, source) for document, source in decoded if source is not None)

    admit = Admission(
        (source for _, source in of_kind("RuntimeClass", wire.RuntimeClass)),
        (source for _, source in of_kind("PriorityClass", wire.PriorityClass)),
    )
    sources = [admit.pod(source) for _, source in of_kind("Pod", wire.Pod)]
    workloads = [
        (document, admit.workload(source)) for kind in WORKLOADS for document, source in of_kind(kind, wire.Workload)
    ]
    for document in (document for document, source in workloads if source.metadata.annotations.surge):
        where = document.at("metadata", "annotations").where(SURGE)
        findings.warning(where, "has no effect here; move it to spec.template.metadata.annotations")
    deployments = {_key(source.metadata) for document, source in workloads if document["kind"] == "Deployment"}
    made: dict[str, VolumeClaim] = {}  # the claims that controllers would create
    pods = [_as_submitted(source, made) for source in sources]
    for document, source in workloads:
        owner = decode.controller(source.metadata)
        has_deployment = owner is not None and (_key(source.metadata)[0], owner.name) in deployments
        if not has_deployment and not any(_belongs(pod, source) for pod in sources):
            pods += _replicas(document, source, made, findings)
    given = decode.storage(
        (source for _, source in of_kind("PersistentVolumeClaim", wire.VolumeClaim)),
        (source for _, source in of_kind("PersistentVolume", wire.PersistentVolume)),
        (source for _, source in of_kind("StorageClass", wire.StorageClass)),
        (source for _, source in of_kind("CSINode", wire.CsiNode)),
    )
    patterns = [(document["kind"], source) for document, source in workloads]
    patterns += [
        ("PodTemplate", admit.workload(own.as_workload())) for _, own in of_kind("PodTemplate", wire.PodTemplate)
    ]
    return Objects(
        templates={
            f"{_key(own.metadata)[0]}/{kind}/{own.metadata.name}": decode.template(own) for kind, own in patterns
        },
        pods=tuple(pods),
        nodes=tuple(_node(source) for _, source in of_kind("Node", wire.Node)),
        daemon_sets=tuple(
            decode.daemon_set(admit.workload(source)) for _, source in of_kind("DaemonSet", wire.Workload)
        ),
        storage=_with_assumed_classes(replace(given, claims=made | given.claims)),
        namespaces={source.metadata.name: source.metadata.labels for _, source in of_kind("Namespace", wire.Namespace)},
        pod_budgets=tuple(_pod_budget(source, pods) for _, source in of_kind("PodDisruptionBudget", wire.PodBudget)),
    )


def _key(metadata: wire.Metadata) -> tuple[str, str]:
    return metadata.namespace or "default", metadata.name


def _with_assumed_classes(storage: Storage) -> Storage:
    """With no StorageClass in the input, every class is taken to make EBS volumes wherever the pod goes."""
    names = {claim.storage_class or "default" for claim in storage.claims.values()}
    assumed = {name: StorageClass(EBS_DRIVER, is_default=name == "default") for name in sorted(names)}
    return replace(storage, classes=storage.classes or assumed)


def _as_submitted(source: wire.Pod, made: dict[str, VolumeClaim]) -> Pod:
    """No scheduler has seen a pod in a file, so any unbound one that it would try counts as unschedulable."""
    namespace, name = _key(source.metadata)
    for volume in source.spec.volumes:
        if volume.ephemeral:
            made[f"{namespace}/{name}-{volume.name}"] = decode.volume_claim(volume.ephemeral.volume_claim_template)
    pod = replace(decode.pod(source), unschedulable=not source.spec.node_name and not source.spec.scheduling_gates)
    # Only a pod that a cluster printed has a uid. One written by hand stands for a workload's, whose owner it omits.
    if pod.uid:
        return pod
    pod = pod if pod.owner_kind else replace(pod, owner_kind="ReplicaSet", owner_name=name)
    asks = source.metadata.annotations.surge == "true" and pod.owner_kind in ("ReplicaSet", "Deployment")
    return replace(pod, asks_to_surge=asks)


def _pod_budget(source: wire.PodBudget, pods: Sequence[Pod]) -> PodDisruptionBudget:
    """With no status, it allows what its controller would, counting the pods in the input."""
    budget, spec = decode.pod_budget(source), source.spec
    if source.status.disruptions_allowed is not None:
        return budget
    covered = [pod for pod in pods if budget.covers(pod) and not pod.finished and pod.deleted_by is None]

    def count(share: int | str) -> int:
        return share if isinstance(share, int) else -(-len(covered) * int(share[:-1]) // 100)

    least = (
        count(spec.min_available or 0) if spec.max_unavailable is None else len(covered) - count(spec.max_unavailable)
    )
    return replace(budget, allowed=max(sum(bool(pod.node) and not pod.unready for pod in covered) - least, 0))


def _node(source: wire.Node) -> Node:
    node = decode.node(source)
    has_verdict = any(condition.type == "Ready" for condition in source.status.conditions)
    return replace(node, ready=node.ready or not has_verdict, instance_id=node.instance_id or node.name)


def _belongs(pod: wire.Pod, workload: wire.Workload) -> bool:
    namespace, name = _key(workload.metadata)
    if _key(pod.metadata)[0] != namespace:
        return False
    owner = decode.controller(pod.metadata)
    if owner and name in (owner.name, owner.name.removesuffix("-" + pod.metadata.labels.get("pod-template-hash", ""))):
        return True
    selector = shapes.label_selector(workload.spec.selector) if workload.spec.selector else ()
    return bool(selector) and satisfied(selector, pod.metadata.labels)


def _replicas(document: Map, source: wire.Workload, made: dict[str, VolumeClaim], findings: Findings) -> list[Pod]:
    spec, (namespace, name) = source.spec, _key(source.metadata)
    count = spec.replicas
    if document["kind"] == "Job":
        ended = any(each.type in ("Complete", "Failed") and each.status == "True" for each in source.status.conditions)
        count = (
            0
            if ended or spec.suspend
            else min(spec.parallelism, spec.parallelism if spec.completions is None else spec.completions)
        )
    if count > MAX_REPLICAS:
        findings.error(document.at("spec").where("replicas"), f"more than the limit of {MAX_REPLICAS:,} pods; lower it")
        return []
    owner = wire.Owner(document["kind"], name)
    metadata = replace(spec.template.metadata, namespace=namespace, owner_references=(owner,))
    has_own_volumes = spec.volume_claim_templates or any(volume.ephemeral for volume in spec.template.spec.volumes)
    pods: list[Pod] = []
    for pod_name in (f"{name}-{index}" for index in range(count)):
        if pods and not has_own_volumes:
            pods.append(replace(pods[0], name=pod_name))
            continue
        pod = _as_submitted(replace(spec.template, metadata=replace(metadata, name=pod_name)), made)
        own = {f"{each.metadata.name}-{pod_name}": decode.volume_claim(each) for each in spec.volume_claim_templates}
        made |= {f"{namespace}/{claim}": source for claim, source in own.items()}
        pods.append(replace(pod, volume_claims=(*pod.volume_claims, *own)))
    return pods


def _decode(document: Map, schema: type[Wire], findings: Findings) -> Wire | None:
    if not document.at("metadata").text("name") and document.at("metadata").text("generateName"):
        document.at("metadata").put("name", document.at("metadata").text("generateName").rstrip("-"))
    if not document.at("metadata").text("name"):
        findings.error(document.at("metadata").where("name"), "is required; add it")
        return None
    for container, key, value in list(tree.walk(document)):
        if value is None and isinstance(container, Map):
            del container[key]  # as the API server does
    check_spelling(document, schema, findings)
    while True:
        try:
            return msgspec.convert(tree.plain(document), schema, dec_hook=wire.decode_quantity)
        except msgspec.ValidationError as error:
            container, key, message = _locate(document, str(error))
        if not (message.startswith("Expected str") and key in container.texts):
            findings.error(container.where(key), message)
            return None
        container[key] = text = container.texts.pop(key)
        findings.warning(container.where(key), f'{text} is read as the text "{text}"; put it in quotes')


def _locate(document: Map, error: str) -> tuple[Any, tree.Key, str]:
    """The container and key that a msgspec error is about, and its message."""
    message, _, where = error.partition(" - at `$")
    container: Any = document
    key: tree.Key = ""
    rest = where.removesuffix("`")
    while rest and isinstance(container := container[key] if key != "" else container, Map | Seq):
        if rest.startswith("[...]"):  # msgspec does not say which key of a map it was
            key, rest = _suspect(container, message), ""
        elif index := re.match(r"\[(\d+)\]", rest):
            key, rest = int(index[1]), rest[index.end() :]
        else:  # a key can have dots in it, as annotations do
            key = max((name for name in container if rest.startswith(f".{name}")), key=len)
            rest = rest[len(str(key)) + 1 :]
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return container[key] if key != "" else container, missing[1], "is required; add it"
    if "matching regex" in message:  # only a PodDisruptionBudget has such a field
        message = 'write a number with no quotes, or a percentage such as "50%"'
    return container, key, message.replace("`", "")


def _suspect(mapping: Any, message: str) -> str:
    if message.startswith("Expected `str`"):
        return str(next(name for name, value in mapping.items() if not isinstance(value, str)))
    named = [name for name, value in mapping.items() if message.startswith(repr(str(value)))]
    return str(
        next(iter(named or [name for name, value in mapping.items() if isinstance(value, bool | Map | Seq)] or mapping))
    )
