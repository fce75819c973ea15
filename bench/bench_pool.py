"""What a benchmark may launch: one on-demand pool, with EKS's allocatable and three DaemonSets."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from bench.workloads import GPU, RESOURCES, Workload
from joiner.manifests import reader
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s.pods import Pod
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Problem
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.scheduling.pool_options import OptionsCache, PoolOptions
from joiner_cli import catalog_file, offline
from joiner_local.bundled_types import DEFAULT_ZONES

NOW = 1_800_000_000.0
WIDE, NARROW = "wide", "c7i, m7i, r7i"

_DISCOVERY = [{"tags": {"karpenter.sh/discovery": "bench"}}]
NODE_CLASS = {
    "apiVersion": "karpenter.k8s.aws/v1",
    "kind": "EC2NodeClass",
    "metadata": {"name": "default"},
    "spec": {
        "role": "JoinerNodeRole",
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": _DISCOVERY,
        "securityGroupSelectorTerms": _DISCOVERY,
    },
}
NODE_POOL = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodePool",
    "metadata": {"name": "default"},
    "spec": {
        "template": {
            "spec": {
                "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
                "requirements": [{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}],
                "expireAfter": "Never",
            }
        },
        "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "0s"},
    },
}


def _agent(name: str, cpu: str, memory: str) -> dict[str, Any]:
    container = {"name": name, "image": "pause", "resources": {"requests": {"cpu": cpu, "memory": memory}}}
    spec = {
        "containers": [container],
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "system-node-critical",
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": spec},
        },
    }


DAEMON_SETS = [_agent("cni", "50m", "64Mi"), _agent("proxy", "100m", "64Mi"), _agent("logs", "50m", "128Mi")]


@dataclass(frozen=True)
class BenchPool:
    catalog: Catalog
    has_daemons: bool = True

    @classmethod
    def of(cls, data: Path | None, pool: str = WIDE, gpus: bool = False) -> "BenchPool":
        whole = catalog_file.read(str(data / "ec2-us-east-1.csv") if data else None, DEFAULT_ZONES)
        return cls(replace(whole, types={name: kind for name, kind in whole.types.items() if _is_in(pool, kind, gpus)}))

    @cached_property
    def manifests(self) -> reader.Manifests:
        return self.read([NODE_POOL, NODE_CLASS, *DAEMON_SETS * self.has_daemons])

    def read(self, documents: Sequence[dict[str, Any]], cluster: str = "bench") -> reader.Manifests:
        """Reads documents as Joiner reads a file of them, against this pool's instance types."""
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
        return reader.read(["-"], self.catalog.types, io.BytesIO(text.encode()), cluster)

    def snapshot(self, pods: Iterable[Pod] = ()) -> Snapshot:
        return replace(offline.snapshot(self.manifests, self.catalog, DEFAULT_ZONES, NOW), pods=tuple(pods))

    @cached_property
    def options(self) -> PoolOptions:
        return OptionsCache(self.snapshot()).ranked_options([self.manifests.objects.daemon_sets[0].shape], set()).all[0]

    @property
    def node_cost(self) -> float:
        return node_cost(self.options.node_template)

    @cached_property
    def rows(self) -> list[int]:
        """The index of one offering of each instance type. One is enough, as prices are the same in every zone."""
        return [row for row, each in enumerate(self.options.offerings.listed) if each.zone == DEFAULT_ZONES[0]]

    def problem(self, workload: Workload) -> Problem:
        allocatable = self.options.free_resources(RESOURCES)[self.rows]
        allowed = np.array([(size <= allocatable).all(1) for size in workload.size])
        return Problem(workload.size, allocatable, self.options.offerings.price[self.rows] + self.node_cost, allowed)


def _is_in(pool: str, kind: InstanceType, gpus: bool) -> bool:
    family = re.match(r"([a-z]+)([0-9]+)", kind.name)
    if not family or kind.arch != "amd64" or kind.is_metal:
        return False
    if pool == NARROW:
        return kind.name.partition(".")[0] in ("c7i", "m7i", "r7i")
    is_general = family[1] in ("c", "m", "r") and int(family[2]) >= 5
    return is_general or (gpus and family[1] in ("g", "p") and int(family[2]) >= 4 and GPU in kind.devices)
