"""The pods that the benchmarks plan for. The synthetic ones are seeded."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB, PODS
from joiner.planning.packing.problem import Ints

GPU = "nvidia.com/gpu"
RESOURCES = (CPU, MEMORY, PODS, GPU)


@dataclass(frozen=True)
class Workload:
    name: str
    size: Ints  # shapes x RESOURCES
    queue: Ints  # the shape of each pod, in order of creation

    @classmethod
    def of(cls, name: str, rows: Ints) -> "Workload":
        """Builds a workload from a row of millicores, MiB and GPUs for each pod."""
        shapes, queue = np.unique(np.asarray(rows, dtype=np.int64), axis=0, return_inverse=True)
        size = np.column_stack([shapes[:, 0], shapes[:, 1] * MIB, np.ones(len(shapes), np.int64), shapes[:, 2]])
        return cls(name, size, queue.ravel())

    @property
    def count(self) -> Ints:
        return np.bincount(self.queue, minlength=len(self.size))

    @property
    def needs_gpus(self) -> bool:
        return bool(self.size[:, 3].any())

    @property
    def title(self) -> str:
        return f"{self.name} ({len(self.queue):,})"

    def shapes(self) -> list[PodShape]:
        rows = (zip(RESOURCES, row, strict=True) for row in self.size.tolist())
        return [PodShape(tuple(sorted(item for item in row if item[1]))) for row in rows]

    def pending(self) -> list[Pod]:
        shapes = self.shapes()
        return [
            Pod(
                "default",
                f"pod-{number}",
                shapes[shape],
                uid=str(number),
                owner_kind="ReplicaSet",
                owner_name=f"app-{shape}",
                unschedulable=True,
            )
            for number, shape in enumerate(self.queue.tolist())
        ]


def microservices() -> Workload:
    """30 Deployments, made one after another."""
    shapes, replicas = microservice_deployments()
    return Workload.of("microservices", np.repeat(shapes, replicas, axis=0))


def microservice_deployments() -> tuple[Ints, Ints]:
    """Returns a row of millicores, MiB and GPUs for each Deployment, and its replicas."""
    rng = np.random.default_rng(0)
    cpu = rng.choice([100, 250, 500, 1000, 2000], 30, p=[0.2, 0.3, 0.25, 0.15, 0.1])
    memory = 2 ** np.round(np.log2(cpu * rng.choice([1, 2, 4, 8], 30)))
    return np.column_stack([cpu, memory, 0 * cpu]).astype(np.int64), np.bincount(_replicas(rng, np.arange(30), 300))


def mixed() -> Workload:
    """20 Deployments heavy in CPU and 20 heavy in memory, interleaved."""
    rng = np.random.default_rng(0)
    cpu = np.r_[rng.choice([1000, 1500, 2000, 3000, 4000], 20), rng.choice([250, 500, 750, 1000, 2000], 20)]
    gib_per_cpu = np.r_[rng.choice([0.5, 1, 1.5, 2], 20), rng.choice([6, 8, 12, 16], 20)]
    rows = _replicas(rng, np.column_stack([cpu, cpu * gib_per_cpu * 1.024, 0 * cpu]), 5000)
    return Workload.of("mixed", rng.permutation(rows))


def in_200_shapes(pods: int) -> Workload:
    rng = np.random.default_rng(0)
    return Workload.of("200 shapes", rng.permutation(_replicas(rng, _random_shapes(rng, 200), pods)))


def distinct() -> Workload:
    rng = np.random.default_rng(0)
    return Workload.of("all distinct", rng.permutation(np.unique(_random_shapes(rng, 2100), axis=0))[:2000])


def every(data: Path | None) -> list[Workload]:
    """The synthetic workloads and, given the data folder, the real ones too."""
    synthetic = [microservices(), mixed(), distinct(), in_200_shapes(100_000)]
    if data is None:
        return synthetic
    boutique = columns(data / "online-boutique.csv", "cpu_milli", "memory_mib")
    trace = columns(data / "alibaba-gpu-2023.csv", "cpu_milli", "memory_mib", "gpus")
    real = [
        Workload.of("Online Boutique", np.repeat(np.column_stack([boutique, 0 * boutique[:, 0]]), 25, axis=0)),
        Workload.of("Alibaba, CPU only", trace[trace[:, 2] == 0]),
        Workload.of("Alibaba, with GPUs", trace),
    ]
    return sorted([*real, *synthetic], key=lambda each: len(each.queue))


def columns(path: Path, *names: str) -> Ints:
    with path.open() as file:
        rows = csv.DictReader(file)
        try:
            return np.array([[int(row[name]) for name in names] for row in rows]).reshape(-1, len(names))
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{path}:{rows.line_num}: needs a whole number in each of {', '.join(names)}") from None


def _replicas(rng: np.random.Generator, shapes: Ints, pods: int) -> Ints:
    weights = rng.lognormal(0, 0.8, len(shapes))
    return np.repeat(shapes, 1 + rng.multinomial(pods - len(shapes), weights / weights.sum()), axis=0)


def _random_shapes(rng: np.random.Generator, count: int) -> Ints:
    cpu = np.exp(rng.uniform(np.log(100), np.log(4000), count))
    memory = cpu * np.exp(rng.uniform(np.log(1), np.log(10), count))
    return np.column_stack([cpu, memory, 0 * cpu]).astype(np.int64)
