"""The resources that a pool's real nodes advertise, where software on the node decides them and EC2 cannot know.

NVIDIA's device plugin can offer a GPU as several time slices, or as MIG partitions under other names. User data can set
huge pages aside. The VPC resource controller decides how many addresses and branch interfaces a node offers. What the
nodes show is also stored, so that it outlasts a pool's last node.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from joiner.model.ec2.branch_interfaces import branch_interfaces
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import HUGE_PAGES_PREFIX, POD_ENI, WINDOWS_ADDRESS, Resources
from joiner.model.records.node_claims import ObservedResources

_GPU_PREFIXES = ("nvidia.com/", "amd.com/")
_LEARNED_PREFIXES = (*_GPU_PREFIXES, HUGE_PAGES_PREFIX, POD_ENI, WINDOWS_ADDRESS)
_SETTLING_SECONDS = 300  # in which a node that is not initialized may still be setting its devices up


class Observation(NamedTuple):
    """What a pool's nodes of one instance type advertise."""

    instance_type: InstanceType
    resources: Resources
    is_current: bool  # whether such a node exists now

    @property
    def is_surprise(self) -> bool:
        """Whether the nodes advertise anything other than what is known of their instance type."""
        expected = _only(self.instance_type.devices, *_GPU_PREFIXES)
        if POD_ENI in self.resources:
            expected[POD_ENI] = branch_interfaces(self.instance_type.name)
        if WINDOWS_ADDRESS in self.resources:
            expected[WINDOWS_ADDRESS] = self.instance_type.ipv4_per_eni - 1
        return self.resources != expected


def observations(
    pool: str,
    fingerprint: str,
    nodes: Iterable[Node],
    stored: Iterable[ObservedResources],
    catalog: Catalog,
    now: float,
) -> dict[str, Observation]:
    """Returns what is known of the pool's nodes, by instance type. Where nodes differ, the least counts.

    A node that was built from other manifests says nothing, as a label or user data may select its configuration.
    """
    by_type = {
        record.instance_type: Observation(catalog.types[record.instance_type], record.resources, is_current=False)
        for record in stored
        if (record.pool, record.fingerprint) == (pool, fingerprint) and record.instance_type in catalog.types
    }
    for node in nodes:
        instance_type = catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, ""))
        is_settled = labels.INITIALIZED in node.labels or now >= node.created_at + _SETTLING_SECONDS
        if not (instance_type and node.ready and is_settled and node.fingerprint in ("", fingerprint)):
            continue
        resources = {
            name: count for name, count in node.capacity.items() if count and name.startswith(_LEARNED_PREFIXES)
        }
        if _gpu_count(resources) < _gpu_count(instance_type.devices):
            continue  # its device plugin has not started, or a GPU has failed
        earlier = by_type.get(instance_type.name)
        if earlier and earlier.is_current:
            resources = _least([earlier.resources, resources])
        by_type[instance_type.name] = Observation(instance_type, resources, is_current=True)
    # Usually every node is as predicted. Such a pool then shares its predictions with the others of its node class.
    return by_type if any(observation.is_surprise for observation in by_type.values()) else {}


def corrected(predicted: Resources, instance_type: InstanceType, observed: Mapping[str, Observation]) -> Resources:
    """Returns a type's predicted capacity, with what the pool's nodes have shown.

    A type that has not been seen is taken to have the pool's huge pages, and to share out its GPUs as the types with
    the same model of GPU do.
    """
    if own := observed.get(instance_type.name):
        sources, learned = [own], own.resources
    else:
        sources = [other for other in observed.values() if _has_same_gpu(other.instance_type, instance_type)]
        learned = _least([_only(other.resources, HUGE_PAGES_PREFIX) for other in observed.values()])
        learned |= _least([_gpus_scaled_to(instance_type, other) for other in sources])

    if not any(source.is_current for source in sources):
        # The configuration may have changed since. Were a resource taken away here, no node would come to correct it.
        return predicted | {name: max(count, predicted.get(name, 0)) for name, count in learned.items()}
    if _has_gpus(learned):  # MIG partitions take the place of whole GPUs
        predicted = {name: count for name, count in predicted.items() if not name.startswith(_GPU_PREFIXES)}
    return predicted | learned


def _has_gpus(resources: Resources) -> bool:
    return any(name.startswith(_GPU_PREFIXES) for name in resources)


def _gpu_count(resources: Resources) -> int:
    return sum(_only(resources, *_GPU_PREFIXES).values())


def _has_same_gpu(first: InstanceType, second: InstanceType) -> bool:
    models = [(each.attributes.get("gpu-name"), each.attributes.get("gpu-memory")) for each in (first, second)]
    return models[0] == models[1] and _has_gpus(first.devices) and _has_gpus(second.devices)


def _gpus_scaled_to(instance_type: InstanceType, other: Observation) -> Resources:
    own_gpus, other_gpus = _gpu_count(instance_type.devices), _gpu_count(other.instance_type.devices)
    return {name: count * own_gpus // other_gpus for name, count in _only(other.resources, *_GPU_PREFIXES).items()}


def _only(resources: Resources, *prefixes: str) -> Resources:
    return {name: count for name, count in resources.items() if name.startswith(prefixes)}


def _least(all_resources: list[Resources]) -> Resources:
    """Returns the resources that all of them have, each at its lowest amount."""
    first = all_resources[0] if all_resources else {}
    least = {name: min(resources.get(name, 0) for resources in all_resources) for name in first}
    return {name: count for name, count in least.items() if count}
