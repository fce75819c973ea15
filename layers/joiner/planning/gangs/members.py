"""Working out a snapshot's gangs: their minimum, their waiting pods, and a placeholder for each requested pod."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from joiner.model.k8s.gangs import COSCHEDULING, Gang, GangRef
from joiner.model.k8s.pods import Pod
from joiner.model.provisioning_requests import ProvisioningRequest
from joiner.model.snapshot import Snapshot

_MAX_PLACEHOLDERS = 50_000  # of all the requests that are planned at once
_KEEP_ENDED_SECONDS = 86400  # for how long `joiner explain` knows a request that has ended


def refs_in(pods: Iterable[Pod]) -> set[GangRef]:
    """Returns the gangs that the pods belong to, unless all of a gang's pods have finished."""
    return {pod.gang for pod in pods if pod.gang and not pod.finished}


def with_gangs(
    snapshot: Snapshot, pod_groups: Iterable[Gang], requests: Sequence[ProvisioningRequest] | None
) -> Snapshot:
    """Returns the snapshot with its gangs. `requests` is None if they could not be read."""
    refs = refs_in(snapshot.pods)
    if not (refs or requests):
        return replace(snapshot, requests=None) if requests is None else snapshot
    members = defaultdict(list)
    for pod in snapshot.pods:
        if pod.gang:
            members[pod.gang].append(pod)

    request_gangs, requested_pods = _requested(snapshot, requests or (), members)
    gangs = {gang.ref: gang for gang in (*pod_groups, *request_gangs)}
    for ref in refs - gangs.keys():
        if ref.is_request and requests is None:
            gangs[ref] = Gang(ref)
        elif not ref.is_request and ref.api_group != COSCHEDULING:  # that plugin schedules such pods one by one
            gangs[ref] = Gang(ref, problem="it does not exist")

    open_requests = {request.ref: request for request in requests or () if request.is_open(snapshot.now)}
    gangs = {ref: gang for ref, gang in gangs.items() if ref in open_requests or (ref in refs and _has_several(gang))}
    # A gang scheduler may report only some of a gang's pods as unschedulable, and different ones in each round.
    # In a cluster with no node, kube-scheduler reports an error for a gang instead.
    refused = {
        ref
        for ref in gangs.keys() - open_requests.keys()
        if not snapshot.nodes or ref in snapshot.claims_by_gang or any(pod.needs_node for pod in members[ref])
    }

    def as_member(pod: Pod) -> Pod:
        if pod.gang not in gangs:
            return replace(pod, gang=None)
        if pod.needs_node and pod.gang in open_requests:
            return _as_requested(pod, open_requests[pod.gang])
        return replace(pod, unschedulable=True) if pod.gang in refused and not (pod.node or pod.is_gated) else pod

    return replace(
        snapshot,
        pods=tuple(as_member(pod) if pod.gang else pod for pod in snapshot.pods),
        gangs=tuple(gangs.values()),
        requests=None if requests is None else tuple(each for each in requests if _is_recent(each, snapshot.now)),
        requested_pods=tuple(requested_pods),
    )


def _requested(
    snapshot: Snapshot, requests: Iterable[ProvisioningRequest], members: Mapping[GangRef, list[Pod]]
) -> tuple[list[Gang], list[Pod]]:
    """Returns the requests as gangs, and their placeholders.

    Large requests come last, so that those which cannot be met keep no other from being planned.
    """

    def turn(request: ProvisioningRequest) -> tuple[bool, bool, int]:
        return request.provisioned_at is None, request.ref not in snapshot.claims_by_gang, request.pod_count

    gangs = []
    placeholders: list[Pod] = []
    for request in sorted(requests, key=turn):
        gang = _gang_of(request, snapshot.now)
        if request.is_open(snapshot.now) and not gang.problem:
            if len(placeholders) + request.pod_count > _MAX_PLACEHOLDERS:
                gang = replace(gang, problem=f"smaller requests ask for {len(placeholders):,} pods")
            else:
                placeholders += _placeholders(request, members.get(request.ref, ()))
        gangs.append(gang)
    return gangs, placeholders


def _has_several(gang: Gang) -> bool:
    """Whether its minimum is over one. Volcano makes a PodGroup for every workload, with a minimum of one."""
    return gang.min_count is None or gang.min_count > 1


def _is_recent(request: ProvisioningRequest, now: float) -> bool:
    return request.final_condition is None or now < request.final_condition.since + _KEEP_ENDED_SECONDS


def _gang_of(request: ProvisioningRequest, now: float) -> Gang:
    """Returns the request as a gang. Pods that name it still get their nodes together once it has ended."""
    gang = Gang(request.ref, request.pod_count, request.created_at, needs_one_zone=request.needs_one_zone)
    if not request.is_open(now):
        has_run = request.provisioned_at is not None
        return replace(gang, min_count=None) if has_run and request.pod_count > 1 else gang
    missing = [pod_set.template for pod_set in request.pod_sets if pod_set.pod is None]
    return replace(
        gang,
        problem=f"there is no PodTemplate {missing[0]} in its namespace" if missing else "",
        may_launch=request.may_launch,
        is_booked=request.provisioned_at is not None,
        # Kueue's topology-aware scheduling creates no pod until it sees nodes that are not cordoned.
        awaits_pods=not request.is_from_kueue,
    )


def _as_requested(pod: Pod, request: ProvisioningRequest) -> Pod:
    """Returns the pod with the shape of its template, for which the request's nodes were launched and keep room.

    Admission gives a real pod further tolerations, so its own shape differs.
    """
    templates = (pod_set.pod for pod_set in request.pod_sets if pod_set.pod)
    template = next((template for template in templates if _is_made_from(template, pod)), None)
    return replace(pod, shape=template.shape, labels=pod.labels | template.labels) if template else pod


def _is_made_from(template: Pod, pod: Pod) -> bool:
    return (
        template.shape.request_items == pod.shape.request_items and template.shape.unsupported == pod.shape.unsupported
    )


def _placeholders(request: ProvisioningRequest, consumers: Iterable[Pod]) -> Iterator[Pod]:
    """Yields a placeholder for each requested pod that has not come, or that the scheduler has yet to try."""
    templates = [pod_set.pod for pod_set in request.pod_sets if pod_set.pod]
    counts = [pod_set.count for pod_set in request.pod_sets]
    for pod in consumers:
        unfilled = [index for index, count in enumerate(counts) if count]
        if unfilled and (pod.has_place or pod.needs_node):
            alike = (index for index in unfilled if _is_made_from(templates[index], pod))
            counts[next(alike, unfilled[0])] -= 1

    remaining = (template for template, count in zip(templates, counts, strict=True) for _ in range(count))
    for number, template in enumerate(remaining):
        yield replace(
            template,
            name=f"provisioningrequest:{request.ref.name}-{number}",  # no real pod's name can have a colon
            owner_kind=request.ref.kind,
            owner_name=request.ref.name,
            unschedulable=True,
            gang=request.ref,
            is_requested=True,
        )
