"""Resolving resource claims: gives each pod the shape that its claims call for, and each node its devices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.device_resources import DeviceResources, driver_resource, drivers_of
from joiner.model.ec2.dra_devices import NVIDIA_DRIVER, PLUGIN_RESOURCES
from joiner.model.k8s import labels
from joiner.model.k8s.devices import DeviceObjects, ResourceClaim
from joiner.model.k8s.pods import RESOURCE_CLAIMS, Pod, PodResourceClaim, PodShape
from joiner.model.k8s.quantities import DEVICE_USE_PREFIX, MAX_AMOUNT, WHOLE_PORT, Resources, add
from joiner.model.k8s.requirements import ANYWHERE, Requirement
from joiner.model.snapshot import Snapshot
from joiner.planning.deadline import never
from joiner.planning.dra.inventory import ByDriver, Inventory
from joiner.planning.dra.selections import ClaimError, Selections, UnsupportedClaimError

_MAX_COMBINATIONS = 16  # of one pod's firstAvailable alternatives; each can cost a plan
_MAX_USERS = 256


class _Claim(NamedTuple):
    """One of a pod's claims."""

    claim: ResourceClaim
    node: str  # on which it is allocated, if it is
    is_charged: bool  # whether this pod stands for its devices. Of the pods that share a claim, only one does.


def are_in_use(snapshot: Snapshot) -> bool:
    """Whether a workload pod has a resource claim, or a node is still on its way for one that had."""
    launched_for = (shape for claim in snapshot.state.claims for shape, _ in claim.shapes)
    return any(map(_has_claims, (*snapshot.pods, *snapshot.requested_pods))) or bool(drivers_of(launched_for))


def resolve(snapshot: Snapshot, objects: DeviceObjects, is_expired: Callable[[], bool] = never) -> Snapshot:
    """Returns the snapshot with claims as requests and devices as resources. `is_expired` limits the time for CEL."""
    inventory = Inventory(snapshot, objects.devices)
    selections = Selections(objects.classes, inventory.distinct_devices(), is_expired)
    resolver = _Resolver(snapshot, objects, selections)
    pods = tuple(map(resolver.resolved, snapshot.pods))
    requested_pods = tuple(map(resolver.resolved, snapshot.requested_pods))

    def count_by_type(by_type: dict[str, ByDriver]) -> dict[str, Resources]:
        return {
            name: selections.count(device for devices in by_driver.values() for device in devices)
            for name, by_driver in by_type.items()
        }

    by_type = {name: resources for name, resources in count_by_type(inventory.by_type).items() if resources}
    by_pool = {pool: count_by_type(own) for pool, own in inventory.by_pool.items()}
    plugin_resource = PLUGIN_RESOURCES[NVIDIA_DRIVER]
    for pool, name in inventory.without_device_plugin() if plugin_resource not in objects.extended_resources else ():
        own = by_pool.setdefault(pool, {})
        own[name] = own.get(name, by_type.get(name, {})) | {plugin_resource: 0}
    devices = DeviceResources(
        by_node=dict(_node_resources(objects, inventory, selections, resolver.held_by_node)),
        published_by_node={
            node: selections.count(entry.device for entry in published if not entry.is_tainted)
            for node, published in inventory.by_node.items()
        },
        by_type=by_type,
        by_pool=by_pool,
        to_remember=None if objects.problem else tuple(inventory.observations),
    )
    return replace(snapshot, pods=pods, requested_pods=requested_pods, devices=devices)


def _node_resources(
    objects: DeviceObjects, inventory: Inventory, selections: Selections, held_by_node: dict[str, Resources]
) -> Iterator[tuple[str, Resources]]:
    """Yields each node with its free devices plus its pods' requests, so that what is left follows the allocations."""
    allocated = {device_id for claim in objects.claims.values() for device_id in claim.allocated_devices}
    for node, published in inventory.by_node.items():
        resources = {driver_resource(entry.device.driver): 0 for entry in published}
        resources |= {DEVICE_USE_PREFIX + entry.device.driver: WHOLE_PORT for entry in published}
        resources |= {
            DEVICE_USE_PREFIX + entry.device.driver: WHOLE_PORT - 1 for entry in published if entry.id in allocated
        }
        free = (entry.device for entry in published if entry.id not in allocated and not entry.is_tainted)
        resources |= selections.count(free)
        add(resources, held_by_node.get(node, {}))
        yield node, resources


class _Resolver:
    """Turns each pod's resource claims into resource requests. A claim that pods share is counted once."""

    def __init__(self, snapshot: Snapshot, objects: DeviceObjects, selections: Selections) -> None:
        self._objects = objects
        self._selections = selections
        self._node_of_device = {entry.id: entry.node for entry in objects.devices}
        self._staying = {node.name for node in snapshot.nodes if node.instance_id not in snapshot.leaving}
        self._shapes: dict[PodShape, PodShape] = {}  # so that equal shapes are one object
        self.held_by_node: dict[str, Resources] = defaultdict(dict)  # the requests for the allocations of bound pods

        # By "namespace/name". The first user stands for the devices, so it has to be one that would need a new node.
        self._users: dict[str, list[Pod]] = defaultdict(list)
        pods = filter(_has_claims, (*snapshot.pods, *snapshot.requested_pods))
        for pod in sorted(pods, key=lambda pod: (not pod.returns_after_eviction, not pod.node, not pod.needs_node)):
            for key in _named_claims(pod):
                self._users[key].append(pod)
        self._conflicts = {key: _sharing_conflict(users) for key, users in self._users.items() if len(users) > 1}

    def resolved(self, pod: Pod) -> Pod:
        """Returns the pod with its devices among its requests, or with the reason why no node is launched for it."""
        if not _has_claims(pod):
            return pod
        shared = [key for key in _named_claims(pod) if key in self._conflicts]
        pod = replace(pod, shared_claim=shared[0] if shared else "")
        try:
            if conflict := next(filter(None, map(self._conflicts.get, shared)), None):
                raise UnsupportedClaimError(f"pods that share ResourceClaim {shared[0]} and {conflict}")
            return self._with_requests(pod, [self._claim_of(pod, entry) for entry in pod.resource_claims])
        except UnsupportedClaimError as error:
            return replace(pod, shape=self._shape(pod.shape, {}, unsupported=str(error)))
        except ClaimError as error:
            return replace(pod, claim_problem=str(error))

    def _claim_of(self, pod: Pod, entry: PodResourceClaim) -> _Claim:
        objects = self._objects
        if objects.problem:
            raise ClaimError(objects.problem)
        key = f"{pod.namespace}/{entry.claim}"
        claim = objects.claims.get(key)
        template = objects.templates.get(f"{pod.namespace}/{entry.template}")
        if template and (claim is None or (not claim.allocated_devices and _same_requests(claim, template))):
            claim = template  # so that a reason names the object that the user wrote
        if claim is None:
            kind = f"ResourceClaimTemplate {entry.template}" if entry.template else f"ResourceClaim {entry.claim}"
            raise ClaimError(f"there is no {kind} in namespace {pod.namespace}, which spec.resourceClaims names")
        if claim.unsupported:
            raise UnsupportedClaimError(f"{claim.unsupported} of {claim.source}")
        node = self._node_of_device.get(claim.allocated_devices[0], "") if claim.allocated_devices else ""
        return _Claim(claim, node, is_charged=bool(entry.template) or self._users[key][0].key == pod.key)

    def _with_requests(self, pod: Pod, claims: list[_Claim]) -> Pod:
        # An allocation ties a pending pod to its node. On a node that is leaving, it ends with the pods that are there.
        claim_node = "" if pod.node else next((each.node for each in claims if each.node in self._staying), "")
        charged = [each for each in claims if each.is_charged and not (claim_node and each.node)]
        choices = [options for each in charged for options in self._options(each.claim, is_bound=bool(pod.node))]
        if prod(map(len, choices)) > _MAX_COMBINATIONS:
            raise UnsupportedClaimError(f"more than {_MAX_COMBINATIONS} combinations of firstAvailable in one pod")
        if pod.node:
            for each in charged:
                if each.node == pod.node:
                    add(self.held_by_node[pod.node], _total(first for first, *_ in self._options(each.claim, True)))
        shapes = (self._shape(pod.shape, _total(choice), claim_node) for choice in product(*choices))
        shape, *other_shapes = dict.fromkeys(shapes)
        return replace(pod, shape=shape, other_shapes=tuple(other_shapes), claim_node=claim_node)

    def _options(self, claim: ResourceClaim, is_bound: bool) -> Iterator[list[Resources]]:
        """Yields each request's alternatives that some device could meet. A bound pod's first is the one it has."""
        for alternatives in claim.requests:
            if is_bound:
                alternatives = tuple(sorted(alternatives, key=lambda each: each.name not in claim.allocated_requests))
            options, errors = [], []
            for request in alternatives:
                try:
                    options.append(self._selections.requests_of(request, claim.source))
                except UnsupportedClaimError:
                    raise
                except ClaimError as error:
                    errors.append(error)
            if not options:
                raise errors[0]
            yield options

    def _shape(self, base: PodShape, devices: Resources, node: str = "", unsupported: str = "") -> PodShape:
        """Returns the pod's shape with these devices, tied to `node` if that is given."""
        on_node = (Requirement(labels.NODE_NAME_FIELD, "In", (node,)),) if node else ()
        others = [entry for entry in base.unsupported if entry != RESOURCE_CLAIMS]
        shape = replace(
            base,
            request_items=tuple(sorted((base.requests | devices).items())),
            node_affinity=tuple((*term, *on_node) for term in base.node_affinity),
            unsupported=tuple(filter(None, (*others, unsupported))),
        )
        return self._shapes.setdefault(shape, shape)


def _has_claims(pod: Pod) -> bool:
    return bool(pod.resource_claims) and not (pod.finished or pod.is_daemon_or_static)


def _same_requests(claim: ResourceClaim, template: ResourceClaim) -> bool:
    """Whether the template still asks for what the claim does. It may have been replaced since the claim was made."""
    own, current = (
        [[replace(request, path="") for request in alternatives] for alternatives in each.requests]
        for each in (claim, template)
    )
    return own == current and bool(claim.unsupported) == bool(template.unsupported)


def _named_claims(pod: Pod) -> list[str]:
    """Returns the keys of the claims that the pod names itself, which other pods may name too."""
    return sorted({f"{pod.namespace}/{entry.claim}" for entry in pod.resource_claims if not entry.template})


def _total(all_requests: Iterable[Resources]) -> Resources:
    """Returns what several requests take together. A pod's use of a driver counts once."""
    total: Resources = {}
    for requests in all_requests:
        for resource, amount in requests.items():
            so_far = total.get(resource, 0)
            is_use = resource.startswith(DEVICE_USE_PREFIX)
            if is_use and so_far and WHOLE_PORT in (so_far, amount):
                raise UnsupportedClaimError("allocationMode: All beside another request for the same driver's devices")
            total[resource] = max(so_far, amount) if is_use else min(so_far + amount, MAX_AMOUNT)
    return total


def _sharing_conflict(users: Sequence[Pod]) -> str:
    """Returns why the pods that share a claim cannot be planned as one pod, or "" if they can."""
    if len(users) > _MAX_USERS:
        return f"are more than the {_MAX_USERS} that status.reservedFor holds"
    if len({tuple(_named_claims(pod)) for pod in users}) > 1:
        return "differ in spec.resourceClaims[].resourceClaimName"
    shapes = {pod.shape for pod in users}
    if len({shape.node_affinity for shape in shapes} - {ANYWHERE}) > 1:
        return "differ in spec.nodeSelector or spec.affinity.nodeAffinity"
    if any(not term.weight for shape in shapes for term in (*shape.affinity, *shape.anti_affinity)):
        return "have a required spec.affinity.podAffinity or podAntiAffinity"
    if any(spread.required for shape in shapes for spread in shape.spreads):
        return "have spec.topologySpreadConstraints with DoNotSchedule"
    return ""
