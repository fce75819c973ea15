"""Reading the PodGroups of Kubernetes, of Volcano and of the coscheduling plugin."""

from collections.abc import Collection, Iterable

import msgspec

from joiner.kube import discovery, wire
from joiner.kube.api import KubeApi
from joiner.kube.decode import timestamp
from joiner.kube.parsing import parse
from joiner.kube.transport import KubeError, Transport
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import COSCHEDULING, KUBERNETES, VOLCANO, Gang, GangRef

API_GROUPS = (KUBERNETES, VOLCANO, COSCHEDULING)


class _GangPolicy(wire.Wire, frozen=True):
    min_count: wire.Count = 0


class _SchedulingPolicy(wire.Wire, frozen=True):
    gang: _GangPolicy = _GangPolicy()


class _Topology(wire.Wire, frozen=True):
    key: str


class _Constraints(wire.Wire, frozen=True):
    topology: tuple[_Topology, ...] = ()


class _Spec(wire.Wire, frozen=True):
    min_member: wire.Count = 0  # of Volcano and the coscheduling plugin; the others are Kubernetes' own
    scheduling_policy: _SchedulingPolicy = _SchedulingPolicy()
    scheduling_constraints: _Constraints = _Constraints()
    resource_claims: tuple[wire.Wire, ...] = ()


class PodGroup(wire.Wire, frozen=True):
    metadata: wire.Metadata
    spec: _Spec = _Spec()


def read(transport: Transport, refs: Collection[GangRef]) -> list[Gang]:
    """Returns the gangs of those of these PodGroups that exist.

    Where a PodGroup cannot be read, its minimum is taken to be all of its pods.
    """
    gangs: list[Gang] = []
    for api_group in API_GROUPS:
        wanted = {ref for ref in refs if ref.api_group == api_group}
        if not wanted:
            continue
        try:
            root = discovery.api_root(transport, api_group, "podgroups")
            sources = KubeApi(transport).items(f"{root}/podgroups", msgspec.Raw) if root else []
        except KubeError:  # a missing right, or a broken CRD, must not stop the other pods' launches
            gangs += map(Gang, sorted(wanted))
            continue
        if root is None and api_group == KUBERNETES:  # as in 1.35, whose alpha API has other objects
            gangs += map(Gang, sorted(wanted))
        gangs += [gang for gang in _decoded(api_group, sources) if gang.ref in wanted]
    return gangs


def gang_of(api_group: str, source: PodGroup) -> Gang:
    """Converts a PodGroup."""
    metadata, spec = source.metadata, source.spec
    created_at = timestamp(metadata.creation_timestamp) or 0
    topology_keys = [each.key for each in spec.scheduling_constraints.topology]
    problem = ""
    if spec.resource_claims:
        problem = "Joiner does not plan for its spec.resourceClaims"
    elif not all(key in (labels.ZONE, labels.ZONE_ID) for key in topology_keys):
        problem = "Joiner plans for its spec.schedulingConstraints.topology only by zone"
    min_count = spec.scheduling_policy.gang.min_count or spec.min_member
    return Gang(_ref(api_group, metadata), min_count, created_at, problem, needs_one_zone=bool(topology_keys))


def _decoded(api_group: str, sources: Iterable[msgspec.Raw]) -> Iterable[Gang]:
    for source in map(bytes, sources):
        try:
            yield gang_of(api_group, parse(source, PodGroup))
        except KubeError:
            yield Gang(_ref(api_group, parse(source, wire.AnyObject).metadata))


def _ref(api_group: str, metadata: wire.Metadata) -> GangRef:
    return GangRef(api_group, metadata.namespace or "default", metadata.name)
