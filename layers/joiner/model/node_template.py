"""What a pool's nodes will look like. Planning predicts from it, and launching builds from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from joiner.model import allocatable
from joiner.model.config import fingerprints
from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import WINDOWS_BUILDS, Image, NodeClass, Reservation, ResolvedClass, Subnet
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import InstanceType, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import ATTACH_PREFIX, EFA, Resources
from joiner.model.k8s.requirements import Requirement, Term, equal_to, satisfied
from joiner.model.k8s.storage import EBS_DRIVER
from joiner.model.records import backoffs

ONCE_READY = {labels.REGISTERED: "true", labels.INITIALIZED: "true"}

_OF_PURCHASE = (labels.ZONE, labels.ZONE_ID, labels.REGION, labels.CAPACITY_TYPE)


def memory_key(instance_type: str, image: str) -> str:
    return f"{instance_type}/{image}"


@dataclass(frozen=True)
class NodeTemplate:
    cluster: Cluster
    pool: NodePool
    node_class: NodeClass
    resolved: ResolvedClass
    seen_memory: dict[str, int]
    # Attach limits that real nodes report: by instance type, and under "" those that hold whatever the type.
    seen_limits: dict[str, Resources] = field(default_factory=dict)
    active_backoffs: Mapping[backoffs.BackOffKey, str] = field(default_factory=dict)

    @property
    def requirements(self) -> Term:
        """A template label such as kubernetes.io/arch cannot be assigned, so it selects instead."""
        derived = {key: value for key, value in self.pool.labels.items() if key in labels.WELL_KNOWN}
        tenancy = Requirement(labels.TENANCY, "In", ("default", "dedicated"))
        return (*self.pool.requirements, *equal_to(derived), tenancy)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprints.fingerprint(self.pool, self.node_class)

    @cached_property
    def join_failure_key(self) -> backoffs.BackOffKey:
        images = [image.id for image in self.resolved.images]
        return backoffs.join_failure_key(self.pool.name, [self.fingerprint, images, self.resolved.security_groups])

    @cached_property
    def subnets(self) -> dict[str, Subnet]:
        """By zone: the one with most free addresses."""
        ranked = sorted(self.resolved.subnets, key=lambda subnet: (self._free_in(subnet), subnet.id))
        return dict(sorted({subnet.zone: subnet for subnet in ranked}.items()))

    @cached_property
    def full_zones(self) -> set[str]:
        return {zone for zone, subnet in self.subnets.items() if not self._free_in(subnet)}

    def reservation(self, offering: Offering) -> Reservation | None:
        return next((each for each in self.resolved.reservations if each.id == offering.reservation), None)

    def shared_labels(self) -> dict[str, str]:
        """The labels that every node of the pool has."""
        shared = {key: value for key, value in self.pool.labels.items() if key not in labels.WELL_KNOWN}
        shared |= {labels.NODE_POOL: self.pool.name, labels.NODE_CLASS: self.node_class.name, labels.OS: "linux"}
        if self.node_class.is_windows:
            shared |= {labels.OS: "windows", labels.WINDOWS_BUILD: WINDOWS_BUILDS[self.node_class.family]}
        if self.resolved.placement_group:
            shared[labels.PLACEMENT_GROUP] = self.resolved.placement_group.id
        return labels.with_synonyms(shared)

    def zone_labels(self, zone: str) -> dict[str, str]:
        own = {labels.ZONE: zone, labels.REGION: self.cluster.region or zone[:-1]}
        if subnet := self.subnets.get(zone):
            own[labels.ZONE_ID] = subnet.zone_id
        return labels.with_synonyms(own)

    def node_labels(self, chosen: dict[str, str], kind: InstanceType, offering: Offering) -> dict[str, str]:
        """`chosen` holds the values picked for labels that the pool leaves open."""
        return (
            self.shared_labels()
            | chosen
            | kind.labels()
            | self.zone_labels(offering.zone)
            | self.market_labels(offering)
        )

    def market_labels(self, offering: Offering) -> dict[str, str]:
        reservation = self.reservation(offering) if offering.reservation else None
        return {labels.CAPACITY_TYPE: offering.capacity_type} | (reservation.labels() if reservation else {})

    def image(self, kind: InstanceType) -> Image | None:
        own = kind.labels()
        return next((image for image in self.resolved.images if satisfied(image.suits, own)), None)

    def can_boot(self, kind: InstanceType) -> bool:
        """Whether the type has all that the class asks of EC2."""
        node_class, group = self.node_class, self.resolved.placement_group
        efas = sum(interface.kind == "efa-only" for interface in node_class.interfaces)
        return (
            (kind.arch == "amd64" or not node_class.is_windows)
            and (allocatable.supports_prefixes(kind) or not (self.cluster.ipv6 or node_class.prefix_count))
            and (group is None or group.strategy in kind.placement_strategies)
            and (kind.nested_virtualization or node_class.cpu_options.get("NestedVirtualization") != "enabled")
            and efas <= kind.devices.get(EFA, 0)
            and all(each.card < kind.network_cards and each.device < kind.max_enis for each in node_class.interfaces)
            and self.image(kind) is not None
        )

    def capacity(self, kind: InstanceType) -> Resources:
        image = self.image(kind) if self.seen_memory else None
        seen = self.seen_memory.get(memory_key(kind.name, image.id)) if image else None
        return allocatable.capacity(self.node_class, kind, self.cluster, seen) | self._overlaid_capacity(kind)

    def overlaid_price(self, kind: InstanceType, offering: Offering) -> float:
        overlays = [each for each in self.cluster.overlays if each.factor is not None and not offering.reservation]
        own = self.node_labels({}, kind, offering) if overlays else {}
        matching = (each.applied_to(offering.price) for each in overlays if satisfied(each.requirements, own))
        return next(matching, offering.price)

    def allocatable(self, kind: InstanceType) -> Resources:
        return allocatable.allocatable(self.node_class, kind, self.capacity(kind))

    def attach_limits(self, kind: InstanceType) -> Resources:
        ebs, general = ATTACH_PREFIX + EBS_DRIVER, self.seen_limits.get("", {})
        estimate = max(kind.ebs_attachments - max(len(allocatable.block_devices(self.node_class)), 1), 1)
        return general | {ebs: min(estimate, general.get(ebs, estimate))} | self.seen_limits.get(kind.name, {})

    def schedulable_resources(self, kind: InstanceType) -> Resources:
        return self.allocatable(kind) | self.attach_limits(kind)

    def _overlaid_capacity(self, kind: InstanceType) -> Resources:
        """A type has the same resources wherever and however it is bought, so those labels do not count."""
        added: Resources = {}
        for overlay in (each for each in self.cluster.overlays if each.capacity):
            own = self.shared_labels() | kind.labels()
            if satisfied((each for each in overlay.requirements if each.key not in _OF_PURCHASE), own):
                added = overlay.capacity | added
        return added

    def _free_in(self, subnet: Subnet) -> int:
        return 0 if backoffs.subnet_key(subnet.id) in self.active_backoffs else subnet.free_addresses
