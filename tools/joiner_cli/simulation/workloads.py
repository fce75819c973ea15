"""What stands in for the ReplicaSet and Job controllers: they turn a trace into pods, and replace evicted pods."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from joiner.kube import decode, wire
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import PODS
from joiner.model.k8s.taints import Toleration
from joiner_cli.deployed import CommandError
from joiner_cli.simulation.clock import VirtualClock
from joiner_cli.simulation.cluster import Cluster
from joiner_cli.simulation.trace import GPU, Trace, TracePod

_GPU_TOLERATION = Toleration(GPU, "Exists", effect="NoSchedule")  # which EKS's admission adds to a pod that has GPUs


class PodTemplates:
    """The pod that each row of a trace stands for: the row's requests, on the workload that its group names."""

    def __init__(self, workloads: Sequence[wire.Workload], groups: Iterable[str]) -> None:
        self._by_group: dict[str, Pod] = {}
        self._by_size: dict[tuple[str, int, int, int], Pod] = {}
        self.matched: dict[str, wire.Workload] = {}  # by group
        by_name = defaultdict(list)
        for workload in workloads:
            by_name[workload.metadata.name].append(workload)
            by_name[f"{_namespace(workload)}/{workload.metadata.name}"].append(workload)
        for group in dict.fromkeys(groups):
            namespaces = sorted(set(map(_namespace, by_name[group])))
            if len(namespaces) > 1:
                choices = " or ".join(f"{namespace}/{group}" for namespace in namespaces)
                raise CommandError(f"the trace's group {group} names workloads in several namespaces; write {choices}")
            if namespaces:
                self.matched[group] = by_name[group][0]
            self._by_group[group] = _template_pod(group, self.matched.get(group))

    def of(self, row: TracePod) -> Pod:
        key = (row.group, row.cpu_milli, row.memory_mib, row.gpus)
        if key not in self._by_size:
            pod = self._by_group[row.group]
            requests = pod.shape.requests | row.requests | {PODS: 1}
            shape = replace(pod.shape, request_items=tuple(sorted(item for item in requests.items() if item[1])))
            if row.gpus:
                shape = replace(shape, tolerations=tuple(sorted({*shape.tolerations, _GPU_TOLERATION})))
            self._by_size[key] = replace(pod, shape=shape)
        return self._by_size[key]


def _namespace(workload: wire.Workload) -> str:
    return workload.metadata.namespace or "default"


def _template_pod(group: str, workload: wire.Workload | None) -> Pod:
    if workload is None:
        return Pod("default", group, PodShape(()))
    template = workload.spec.template
    metadata = replace(template.metadata, name=workload.metadata.name, namespace=_namespace(workload))
    return replace(decode.pod(replace(template, metadata=metadata)), node="", volume_claims=())


@dataclass(eq=False)
class _Owner:
    """A ReplicaSet, or a Job of one pod."""

    template: Pod
    group: str
    run_seconds: float = math.inf  # how long a Job's pod has to run without a break
    uids: dict[str, None] = field(default_factory=dict)  # of its pods that are not terminating


class Workloads:
    """Plays a trace against a cluster. `origin` is the Unix time of the trace's second 0."""

    def __init__(
        self, trace: Trace, origin: int, templates: PodTemplates, cluster: Cluster, clock: VirtualClock, seed: int
    ) -> None:
        self._cluster = cluster
        self._clock = clock
        self._random = random.Random(f"arrivals {seed}")
        self._owner_of: dict[str, _Owner] = {}  # by pod uid
        self._replica_sets: dict[str, list[_Owner]] = defaultdict(list)  # by group
        self.groups: dict[str, str] = {}  # by `Pod.workload`
        self.evictions: Counter[str] = Counter()  # by group
        cluster.on_bound = self._start_job
        cluster.on_evicted = self._replace

        for time, changes in self._changes_by_second(trace, templates).items():
            clock.after(origin + time - clock.now(), partial(self._scale, changes))

    @property
    def unfinished_jobs(self) -> int:
        """How many Jobs that have an end are still waiting or running."""
        return sum(owner.run_seconds < math.inf for owner in self._owner_of.values())

    def _changes_by_second(self, trace: Trace, templates: PodTemplates) -> dict[int, Counter[_Owner]]:
        """Returns by how many pods each owner grows or shrinks in each second."""
        changes: dict[int, Counter[_Owner]] = defaultdict(Counter)
        owners: dict[tuple[str, str, PodShape], _Owner] = {}
        for number, row in enumerate(trace.pods):
            template = templates.of(row)
            if row.is_job:
                template = replace(template, owner_kind="Job", owner_name=f"{template.name}-{number}")
                changes[row.arrives_at][_Owner(template, row.group, row.leaves_at - row.arrives_at)] += 1
                continue
            key = (row.group, row.revision, template.shape)
            if key not in owners:
                template = replace(template, owner_kind="ReplicaSet", owner_name=f"{template.name}-{number}")
                owners[key] = _Owner(template, row.group)
                self._replica_sets[row.group].append(owners[key])
            changes[row.arrives_at][owners[key]] += 1
            if row.leaves_at < math.inf:
                changes[int(row.leaves_at)][owners[key]] -= 1
        return changes

    def _scale(self, changes: Counter[_Owner]) -> None:
        for owner, change in changes.items():
            if change < 0:
                related = [self._cluster.pods[uid] for other in self._replica_sets[owner.group] for uid in other.uids]
                pods = [self._cluster.pods[uid] for uid in owner.uids]
                for pod in scale_in_order(pods, related, self._clock.now())[:-change]:
                    self._disown(pod.uid)
                    self._cluster.delete(pod.uid)
        growing = list(changes.elements())
        self._random.shuffle(growing)  # controllers work side by side, so their pods reach the scheduler mixed
        for owner in growing:
            self._create(owner)

    def _create(self, owner: _Owner) -> None:
        uid = self._cluster.create(owner.template)
        owner.uids[uid] = None
        self._owner_of[uid] = owner
        self.groups[owner.template.workload] = owner.group

    def _disown(self, uid: str) -> _Owner:
        owner = self._owner_of.pop(uid)
        del owner.uids[uid]
        return owner

    def _replace(self, evicted: Pod) -> None:
        owner = self._disown(evicted.uid)
        self.evictions[owner.group] += 1
        self._create(owner)

    def _start_job(self, pod: Pod) -> None:
        seconds = self._owner_of[pod.uid].run_seconds
        if seconds < math.inf:
            self._clock.after(seconds, partial(self._finish_job, pod.uid))

    def _finish_job(self, uid: str) -> None:
        if uid in self._owner_of:  # or else it was evicted, and its successor has begun again
            self._disown(uid)
            self._cluster.remove(uid)


def scale_in_order(pods: list[Pod], related: list[Pod], now: float) -> list[Pod]:
    """Returns a ReplicaSet's pods in the order in which it deletes them. `related` are all its Deployment's pods.

    Unbound pods go first, then unready ones, then those with the lowest deletion cost, then those on the nodes with
    the most related pods, and then the newest. Ages compare by their base-2 logarithm, and the uid breaks ties.
    """
    related_by_node = Counter(pod.node for pod in related)

    def rank(pod: Pod) -> tuple[bool, bool, int, int, int, str]:
        age_nanoseconds = int((now - (pod.started_at or pod.created_at or now)) * 1e9)
        neighbours = related_by_node[pod.node]
        return bool(pod.node), not pod.unready, pod.deletion_cost, -neighbours, age_nanoseconds.bit_length(), pod.uid

    return sorted(pods, key=rank)
