"""Node templates: what a pool's nodes will look like. Planning predicts from them, and launching builds from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from joiner.model import allocatable, observed_resources
from joiner.model.config import fingerprints
from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import AL2023, WINDOWS_BUILDS, Image, NodeClass, Reservation, ResolvedClass, Subnet
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import Catalog, InstanceType, Offering
from joiner.model.ec2.cpu_speed import cpu_speed
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import ATTACH_PREFIX, EFA, GIB, Resources
from joiner.model.k8s.requirements import Requirement, Term, equal_to, satisfied
from joiner.model.k8s.storage import EBS_DRIVER, Storage
from joiner.model.records import backoffs

READY_LABELS = {labels.REGISTERED: "true", labels.INITIALIZED: "true"}  # the labels that a node gains as it joins

# The labels that depend on the offering, and not on the instance type.
_OFFERING_LABELS = (labels.ZONE, labels.ZONE_ID, labels.REGION, labels.CAPACITY_TYPE)
_EBS_ATTACHMENTS = ATTACH_PREFIX + EBS_DRIVER
# A node's own disks and network interfaces can explain an EBS attach limit this far below that of its type.
_ATTACH_SLACK = 4
_ANY_TYPE = ""
_GP3_DOLLARS_PER_GIB_HOUR = 0.08 / 730  # the list price for a month, over a month's hours


def memory_key(instance_type: str, image: str) -> str:
    """Returns the id under which the observed memory capacity of an instance type and AMI is stored."""
    return f"{instance_type}/{image}"


def observed_attach_limits(nodes: Iterable[Node], storage: Storage, catalog: Catalog) -> dict[str, Resources]:
    """Returns the lowest volume attach limits that these nodes report, by instance type.

    An EBS limit far below that of the node's type, or any other driver's limit, comes from a setting of the driver,
    which new nodes of every type will share. Such limits are under the key `_ANY_TYPE`.
    """
    limits_by_type: dict[str, Resources] = {}
    for node in nodes:
        instance_type = catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, ""))
        for resource, limit in storage.attach_limits.get(node.name, {}).items():
            scope = _ANY_TYPE
            if (
                instance_type
                and resource == _EBS_ATTACHMENTS
                and limit >= instance_type.ebs_attachments - _ATTACH_SLACK
            ):
                scope = instance_type.name
            limits = limits_by_type.setdefault(scope, {})
            limits[resource] = min(limit, limits.get(resource, limit))
    return limits_by_type


@dataclass(frozen=True)
class NodeTemplate:
    """A NodePool with its resolved EC2NodeClass, which gives the labels, AMI and resources of any of its nodes."""

    cluster: Cluster
    pool: NodePool
    node_class: NodeClass
    resolved: ResolvedClass
    observed_memory: dict[str, int]  # the memory capacity that real nodes have reported, by `memory_key`
    observed_attach_limits: dict[str, Resources] = field(default_factory=dict)  # from `observed_attach_limits`
    active_backoffs: Mapping[backoffs.BackOffKey, str] = field(default_factory=dict)
    observed: Mapping[str, observed_resources.Observation] = field(default_factory=dict)  # by instance type
    devices: Mapping[str, Resources] = field(default_factory=dict)  # the DRA devices of each instance type

    @property
    def requirements(self) -> Term:
        """The requirements that every node of the pool must meet.

        A well-known label in the pool's template, such as kubernetes.io/arch, cannot be assigned, so it counts as a
        further requirement.
        """
        well_known = {key: value for key, value in self.pool.labels.items() if key in labels.WELL_KNOWN}
        tenancy = Requirement(labels.TENANCY, "In", ("default", "dedicated"))
        return (*self.pool.requirements, *equal_to(well_known), tenancy)

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint that a node launched now gets, and that older nodes are checked against for drift."""
        return fingerprints.fingerprint(self.pool, self.node_class)

    @cached_property
    def join_failure_key(self) -> backoffs.BackOffKey:
        """The back-off key for nodes that fail to join. It changes with the manifests, AMIs and security groups."""
        images = [image.id for image in self.resolved.images]
        return backoffs.join_failure_key(self.pool.name, [self.fingerprint, images, self.resolved.security_groups])

    @cached_property
    def class_failure_key(self) -> backoffs.BackOffKey:
        """The back-off key for instances that EC2 cannot build. It changes with the node class and its AMIs."""
        images = [image.id for image in self.resolved.images]
        return backoffs.class_failure_key(self.node_class.name, [self.node_class, images])

    def offering_failure_key(self, offering: Offering) -> backoffs.BackOffKey:
        """Returns the back-off key for this pool's failed launches of an offering. Other pools may still launch it."""
        key = backoffs.offering_key(offering.instance_type, offering.zone, offering.capacity_type)
        return backoffs.failed_offering_key(self.join_failure_key, key)

    @cached_property
    def subnets(self) -> dict[str, Subnet]:
        """The subnet to launch into in each zone, which is the one with the most free addresses."""
        fullest_first = sorted(self.resolved.subnets, key=lambda subnet: (self._free_addresses(subnet), subnet.id))
        by_zone = {subnet.zone: subnet for subnet in fullest_first}  # the last subnet of each zone wins
        return dict(sorted(by_zone.items()))

    @cached_property
    def full_zones(self) -> set[str]:
        """The zones in which no subnet has a free address."""
        return {zone for zone, subnet in self.subnets.items() if not self._free_addresses(subnet)}

    def reservation(self, offering: Offering) -> Reservation | None:
        """Returns the offering's capacity reservation, if it has one that the node class still selects."""
        for reservation in self.resolved.reservations:
            if reservation.id == offering.reservation:
                return reservation
        return None

    def shared_labels(self) -> dict[str, str]:
        """Returns the labels that every node of the pool has."""
        shared = {key: value for key, value in self.pool.labels.items() if key not in labels.WELL_KNOWN}
        shared |= {labels.NODE_POOL: self.pool.name, labels.NODE_CLASS: self.node_class.name, labels.OS: "linux"}
        if self.node_class.is_windows:
            shared |= {labels.OS: "windows", labels.WINDOWS_BUILD: WINDOWS_BUILDS[self.node_class.family]}
        if self.resolved.placement_group:
            shared[labels.PLACEMENT_GROUP] = self.resolved.placement_group.id
        return labels.with_synonyms(shared)

    def zone_labels(self, zone: str) -> dict[str, str]:
        """Returns the zone and region labels of a node in this zone."""
        topology = {labels.ZONE: zone, labels.REGION: self.cluster.region or labels.region_of(zone)}
        if subnet := self.subnets.get(zone):
            topology[labels.ZONE_ID] = subnet.zone_id
        return labels.with_synonyms(topology)

    def node_labels(
        self, chosen_labels: dict[str, str], instance_type: InstanceType, offering: Offering
    ) -> dict[str, str]:
        """Returns all the labels of a node of this offering.

        `chosen_labels` holds the values picked for custom labels that the pool's requirements leave open.
        """
        return (
            self.shared_labels()
            | chosen_labels
            | instance_type.labels()
            | self.zone_labels(offering.zone)
            | self.capacity_type_labels(offering)
        )

    def capacity_type_labels(self, offering: Offering) -> dict[str, str]:
        """Returns the offering's capacity type label, and the labels of its capacity reservation if it has one."""
        reservation = self.reservation(offering) if offering.reservation else None
        return {labels.CAPACITY_TYPE: offering.capacity_type} | (reservation.labels() if reservation else {})

    def image(self, instance_type: InstanceType) -> Image | None:
        """Returns the first of the node class's AMIs that suits the instance type."""
        type_labels = instance_type.labels()
        return next((image for image in self.resolved.images if satisfied(image.requirements, type_labels)), None)

    def can_boot(self, instance_type: InstanceType) -> bool:
        """Whether the instance type supports everything that the node class asks of EC2, and has an AMI."""
        node_class = self.node_class
        if node_class.is_windows and instance_type.arch != "amd64":
            return False
        if node_class.family == AL2023 and instance_type.name.startswith("a1."):  # it needs Graviton2 or later
            return False
        placement_group = self.resolved.placement_group
        if placement_group and placement_group.strategy not in instance_type.placement_strategies:
            return False
        needs_nesting = node_class.cpu_options.get("NestedVirtualization") == "enabled"
        if needs_nesting and not instance_type.nested_virtualization:
            return False
        if not allocatable.holds_reservations(node_class, instance_type, self.cluster):
            return False
        return self._supports_networking(instance_type) and self.image(instance_type) is not None

    @property
    def min_cpu_speed(self) -> float:
        """The pool's minCpuSpeed, or 0 if it has none."""
        return self.cluster.min_cpu_speeds.get(self.pool.name, 0)

    def is_too_slow(self, instance_type: InstanceType) -> bool:
        """Whether the type's processor is slower than the pool's minCpuSpeed."""
        return cpu_speed(instance_type.name) < self.min_cpu_speed

    @property
    def optimizes_for_performance(self) -> bool:
        return self.pool.name in self.cluster.performance_pools

    def price_divisor(self, instance_type: InstanceType) -> float:
        """Returns what the pool divides the type's prices by: its CPU speed with optimizeFor: performance, or else 1.

        A type with accelerators is bought for those, so its CPU speed does not count.
        """
        if self.optimizes_for_performance and not instance_type.is_accelerated:
            return cpu_speed(instance_type.name)
        return 1

    def capacity(self, instance_type: InstanceType) -> Resources:
        """Returns the capacity of a node of this type, as real nodes correct it and as NodeOverlays declare it."""
        image = self.image(instance_type) if self.observed_memory else None
        observed_memory = self.observed_memory.get(memory_key(instance_type.name, image.id)) if image else None
        predicted = allocatable.capacity(self.node_class, instance_type, self.cluster, observed_memory)
        if self.observed:
            predicted = observed_resources.corrected(predicted, instance_type, self.observed)
        return predicted | self._overlaid_capacity(instance_type)

    @property
    def disk_cost(self) -> float:
        """What a node's disks cost an hour, at gp3's list price."""
        disk_bytes = sum(device.size for device in allocatable.block_devices(self.node_class))
        return max(disk_bytes / GIB, 1) * _GP3_DOLLARS_PER_GIB_HOUR

    def overlaid_price(self, instance_type: InstanceType, offering: Offering) -> float:
        """Returns the offering's price after the first NodeOverlay that matches. None applies to a reservation."""
        overlays = [overlay for overlay in self.cluster.overlays if overlay.factor is not None]
        if offering.reservation or not overlays:
            return offering.price
        node_labels = self.node_labels({}, instance_type, offering)
        for overlay in overlays:
            if satisfied(overlay.requirements, node_labels):
                return overlay.applied_to(offering.price)
        return offering.price

    def allocatable(self, instance_type: InstanceType) -> Resources:
        """Returns the status.allocatable that a node of this type is expected to report."""
        return allocatable.allocatable(self.node_class, instance_type, self.capacity(instance_type))

    def attach_limits(self, instance_type: InstanceType) -> Resources:
        """Returns how many volumes of each CSI driver a node of this type can attach.

        What real nodes of the type report wins. Otherwise, the EBS limit is the type's, less the node's own disks.
        """
        disks = max(len(allocatable.block_devices(self.node_class)), 1)
        estimate = max(instance_type.ebs_attachments - disks, 1)
        of_any_type = self.observed_attach_limits.get(_ANY_TYPE, {})
        ebs_limit = min(estimate, of_any_type.get(_EBS_ATTACHMENTS, estimate))
        return of_any_type | {_EBS_ATTACHMENTS: ebs_limit} | self.observed_attach_limits.get(instance_type.name, {})

    def schedulable_resources(self, instance_type: InstanceType) -> Resources:
        """Returns everything that pods can use up on a node of this type: allocatable, attach limits and devices."""
        devices = self.devices.get(instance_type.name, {})
        return self.allocatable(instance_type) | self.attach_limits(instance_type) | devices

    def _supports_networking(self, instance_type: InstanceType) -> bool:
        """Whether the type can have the addresses, network interfaces and connection tracking that its node needs."""
        node_class = self.node_class
        needs_prefixes = self.cluster.ipv6 or node_class.prefix_count
        if needs_prefixes and not allocatable.supports_prefixes(instance_type):
            return False
        if node_class.connection_tracking and instance_type.attributes.get("hypervisor") != "nitro":
            return False
        if not allocatable.has_pod_addresses(node_class, instance_type, self.cluster):
            return False
        if node_class.efa_interface_count > instance_type.devices.get(EFA, 0):
            return False
        if any(each.kind == "efa-only" and each.card not in instance_type.efa_cards for each in node_class.interfaces):
            return False
        return all(
            interface.card < instance_type.network_cards and interface.device < instance_type.max_enis
            for interface in node_class.interfaces
        )

    def _overlaid_capacity(self, instance_type: InstanceType) -> Resources:
        """Returns the resources that NodeOverlays add to the type. Where two set one resource, the first wins.

        A type has the same resources in every zone and capacity type, so requirements on those labels are ignored.
        """
        added: Resources = {}
        for overlay in self.cluster.overlays:
            if not overlay.capacity:
                continue
            on_type = (requirement for requirement in overlay.requirements if requirement.key not in _OFFERING_LABELS)
            if satisfied(on_type, self.shared_labels() | instance_type.labels()):
                added = overlay.capacity | added
        return added

    def _free_addresses(self, subnet: Subnet) -> int:
        """Returns the subnet's free addresses, or 0 while the subnet is backed off."""
        return 0 if backoffs.subnet_key(subnet.id) in self.active_backoffs else subnet.free_addresses
