"""The race's workloads, as Deployments."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench import live_sandbox, workloads
from joiner.model.k8s.quantities import MIB
from joiner_sandbox.kube_client import Object

PREFIX = "app-"  # tells the workload's pods from the DaemonSets'

_BOUTIQUE_REPLICAS = 25
_MOST_REPLICAS_APART = 5  # a spread service of up to this size also keeps to one pod on a node


class Service(NamedTuple):
    name: str
    cpu_milli: int
    memory_mib: int
    replicas: int
    is_spread: bool = False


def of(workload: str, data: Path, scale: float) -> list[Service]:
    return [
        Service(f"{PREFIX}{number}", cpu, memory, math.ceil(replicas * scale), workload == "spread")
        for number, (cpu, memory, replicas) in enumerate(_rows(workload, data))
    ]


def documents(service: Service) -> Iterator[Object]:
    """Yields the Deployment. A spread one keeps to three zones, and has a PodDisruptionBudget too."""
    metadata = {"name": service.name}
    labels = {"app": service.name}
    selector = {"matchLabels": labels}
    pod = live_sandbox.pod(service.name, service.cpu_milli, service.memory_mib * MIB)["spec"]
    if service.is_spread:
        zones = {"topologyKey": "topology.kubernetes.io/zone", "maxSkew": 1, "minDomains": 3}
        pod["topologySpreadConstraints"] = [zones | {"whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}]
        if service.replicas <= _MOST_REPLICAS_APART:
            hosts = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}]
            pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": hosts}}
        budget = {"selector": selector, "maxUnavailable": "25%"}
        yield {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": budget}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": service.replicas, "selector": selector, "template": template}
    yield {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _rows(workload: str, data: Path) -> list[tuple[int, int, int]]:
    """Returns the millicores, MiB and replicas of each Deployment."""
    if workload == "boutique":
        requests = workloads.columns(data / "online-boutique.csv", "cpu_milli", "memory_mib")
        return [(cpu, memory, _BOUTIQUE_REPLICAS) for cpu, memory in requests.tolist()]
    if workload == "burst":
        return [(500, 1024, 1000)]
    if workload == "alibaba":
        pods = workloads.columns(data / "alibaba-gpu-2023.csv", "cpu_milli", "memory_mib", "gpus")
        trace = workloads.Workload.of(workload, pods[pods[:, 2] == 0])
        shapes = zip(trace.size.tolist(), trace.count.tolist(), strict=True)
        return [(cpu, memory // MIB, count) for (cpu, memory, *_), count in shapes]
    sizes, counts = workloads.microservice_deployments()
    rows = [(cpu, memory, count) for (cpu, memory, _), count in zip(sizes.tolist(), counts.tolist(), strict=True)]
    return rows[: {"day": 20, "migration": 5}.get(workload)]
