"""The pods that a ReplicaSet or a Job is still to create, so that one plan serves a whole scale-up.

Controllers create about 20 pods a second. Planning only for those that exist would buy nodes a fragment at a time, and
the last of them late.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from joiner.kube import workloads
from joiner.kube.transport import KubeError
from joiner.model.k8s.pods import Pod
from joiner.model.plan import NewNode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning.scheduling.dropping import without_pods
from joiner.workflows.nodeclaim.batcher import QUIET_SECONDS
from joiner.workflows.runtime.runtime import Runtime

# As many as are created while a node boots and then waits a minute for its pods. More would leave nodes empty.
MAX_PODS = 2000
_MAX_OWNERS = 10  # each costs a request, and a controller works on five at a time
_REPEAT_WARNING_SECONDS = 3600


def find(runtime: Runtime, snapshot: Snapshot, nodes: Sequence[NewNode]) -> list[Pod]:
    """Returns a pending pod for each further replica of the workloads that these new nodes are for.

    A workload counts only if it is seen to create more pods. One that a webhook refuses creates none, and a Job does
    not say so in its status.
    """
    planned = [pod for node in nodes for pod in node.pods]
    if any(pod.is_critical for pod in planned):  # those wait for nothing
        return []
    try:
        missing = _missing_replicas(runtime, snapshot, _one_pod_of_each_owner(planned))
    except KubeError as error:
        warn = partial(runtime.telemetry.warning, "Planning only for the pods that exist", error=str(error))
        runtime.cooldowns.once("uncreated pods", _REPEAT_WARNING_SECONDS, warn)
        return []
    if not missing:
        return []

    runtime.clock.sleep(max(snapshot.now + QUIET_SECONDS - runtime.clock.now(), 0))
    known_uids = {pod.uid for pod in snapshot.pods}
    creating = {pod.workload for pod in runtime.kube.cached_unbound_pods() if pod.uid not in known_uids}
    uncreated: list[Pod] = []
    for pod, count in missing:
        if pod.workload in creating:
            uncreated += [_copy_of(pod, number) for number in range(min(count, MAX_PODS - len(uncreated)))]
    return uncreated


def left_out(snapshot: Snapshot, plan: Plan) -> tuple[Snapshot, Plan]:
    """Returns the snapshot and the plan without the uncreated pods, which cannot be bound or explained."""
    keys = {pod.key for pod in snapshot.pending_pods if pod.is_uncreated}
    if not keys:
        return snapshot, plan
    existing = tuple(pod for pod in snapshot.pods if not pod.is_uncreated)
    return replace(snapshot, pods=existing), without_pods(plan, keys, ())


def _one_pod_of_each_owner(planned: Iterable[Pod]) -> list[Pod]:
    """Returns a pending pod of each of the largest workloads.

    A pod with a volume or a resource claim cannot stand for another. A gang is bought for once its pods exist.
    """
    pods = [pod for pod in planned if pod.needs_node and pod.owner_kind in workloads.OWNER_PATHS]
    pods = [pod for pod in pods if not (pod.volume_claims or pod.resource_claims or pod.gang)]
    by_workload = {pod.workload: pod for pod in pods}
    return [by_workload[workload] for workload, _ in Counter(pod.workload for pod in pods).most_common(_MAX_OWNERS)]


def _missing_replicas(runtime: Runtime, snapshot: Snapshot, samples: Sequence[Pod]) -> list[tuple[Pod, int]]:
    """Returns each of the pods whose controller is short of replicas, with how many more will need a node."""
    owner_names = {pod.owner_name for pod in samples}
    active = defaultdict(list)
    for pod in snapshot.pods:
        if pod.owner_name in owner_names and pod.is_running_workload and pod.detached_at is None:
            active[pod.workload].append(pod)

    quotas: dict[str, workloads.Quotas] = {}
    missing = []
    for sample in samples:
        siblings = active[sample.workload]
        to_create = _wanted_pods(runtime, sample) - len(siblings)
        if to_create <= 0 or any(pod.is_gated for pod in siblings):  # a queue decides how many of those may run
            continue
        if sample.namespace not in quotas:
            quotas[sample.namespace] = workloads.Quotas(runtime.kube, sample.namespace)
        # The newest pods exist, but kube-scheduler has yet to try them, so the plan does not have them either.
        untried = sum(not (pod.node or pod.unschedulable) for pod in siblings)
        if count := untried + quotas[sample.namespace].admit(sample, to_create):
            missing.append((sample, count))
    return missing


def _wanted_pods(runtime: Runtime, pod: Pod) -> int:
    """Returns 0 if there is no such owner: it may have gone, or be a custom resource such as Volcano's Job."""
    try:
        return workloads.wanted_pods(runtime.transport, pod)
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return 0


def _copy_of(pod: Pod, number: int) -> Pod:
    """Returns a stand-in for one more replica of the pod, under a name that no real pod can have."""
    return replace(pod, name=f"{pod.name}+{number}", uid=f"{pod.uid}+{number}", is_uncreated=True)
