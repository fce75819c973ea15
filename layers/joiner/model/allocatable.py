"""Predicts a node's capacity, and the allocatable that the kubelet leaves for pods, before the node exists."""

import math
from fractions import Fraction

from msgspec.structs import replace

from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET, CUSTOM, BlockDevice, Kubelet, NodeClass
from joiner.model.ec2.branch_interfaces import branch_interfaces
from joiner.model.ec2.catalog import InstanceType
from joiner.model.k8s.quantities import (
    CPU,
    EFA,
    EPHEMERAL_STORAGE,
    GIB,
    HUGE_PAGES_PREFIX,
    MEMORY,
    MIB,
    POD_ENI,
    PODS,
    WINDOWS_ADDRESS,
    Resources,
    parse_amount,
)

_ARM_RESERVED_MIB = 64  # never reaches the kubelet, on top of vmMemoryOverheadPercent
# EKS reserves 6% of the first core, 1% of the second, 0.5% of the next two and 0.25% of the rest.
_RESERVED_CPU_TIERS = ((1000, 600), (1000, 100), (2000, 50), (10**9, 25))  # (millicores, share in 10,000ths)
_KUBERNETES_MAX_PODS = 110
_HOST_NETWORK_PODS = 2  # aws-node and kube-proxy, which need no address of their own
_ADDRESSES_PER_PREFIX = 16
_DEFAULT_DISK_GIB = 20
_WINDOWS_DISK_GIB = 50
_BOTTLEROCKET_OS_GIB = 6  # its NVIDIA images need more than 4
EVICTION_DEFAULTS = {"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"}
_EVICTION_SIGNALS = {MEMORY: "memory.available", EPHEMERAL_STORAGE: "nodefs.available"}


def block_devices(node_class: NodeClass) -> tuple[BlockDevice, ...]:
    """Returns the node class's blockDeviceMappings, or its AMI family's defaults if it has none."""
    if node_class.block_devices or node_class.family == CUSTOM:
        return node_class.block_devices
    if node_class.is_windows:
        sizes = {"/dev/sda1": _WINDOWS_DISK_GIB}
    elif node_class.family == BOTTLEROCKET:
        sizes = {"/dev/xvda": _BOTTLEROCKET_OS_GIB, "/dev/xvdb": _DEFAULT_DISK_GIB}
    else:
        sizes = {"/dev/xvda": _DEFAULT_DISK_GIB}
    return tuple(
        BlockDevice(name, {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True}) for name, size in sizes.items()
    )


def pod_device(node_class: NodeClass) -> str:
    """Returns the name of the block device on which the AMI family keeps pods' ephemeral storage."""
    if node_class.family == CUSTOM:
        return node_class.block_devices[-1].name if node_class.block_devices else ""
    if node_class.is_windows:
        return "/dev/sda1"
    if node_class.family == BOTTLEROCKET:
        return "/dev/xvdb"
    return "/dev/xvda"


def max_pods(node_class: NodeClass, instance_type: InstanceType, cluster: Cluster) -> int:
    """Returns the node's maxPods: the node class's setting, or else as many pods as the VPC CNI has addresses for."""
    kubelet = node_class.kubelet
    if kubelet.max_pods:  # the kubelet reads 0 as unset
        pods = kubelet.max_pods
    elif node_class.is_windows or cluster.has_overlay_network:
        pods = _KUBERNETES_MAX_PODS
    elif _gets_prefixes(instance_type, cluster) and node_class.family != CUSTOM:
        # These are the ceilings that EKS recommends, and gives its managed node groups.
        ceiling = 250 if instance_type.vcpu > 30 else _KUBERNETES_MAX_PODS
        pods = min(addressable_pods(node_class, instance_type, cluster), ceiling)
    else:
        pods = _pod_address_slots(node_class, instance_type, cluster) + _HOST_NETWORK_PODS
    if kubelet.pods_per_core and node_class.family != BOTTLEROCKET:
        pods = min(pods, kubelet.pods_per_core * instance_type.vcpu)
    return pods


def addressable_pods(node_class: NodeClass, instance_type: InstanceType, cluster: Cluster) -> int:
    """Returns how many pods the VPC CNI can run on a Linux node, with the two that use the node's own address."""
    addresses_per_slot = _ADDRESSES_PER_PREFIX if _gets_prefixes(instance_type, cluster) else 1
    return _pod_address_slots(node_class, instance_type, cluster) * addresses_per_slot + _HOST_NETWORK_PODS


def has_pod_addresses(node_class: NodeClass, instance_type: InstanceType, cluster: Cluster) -> bool:
    """Whether reservedENIs leaves the type a network interface for pods, or its pods need none."""
    if node_class.is_windows or cluster.has_overlay_network or not cluster.reserved_enis:
        return True
    return _pod_address_slots(node_class, instance_type, cluster) > 0


def holds_reservations(node_class: NodeClass, instance_type: InstanceType, cluster: Cluster) -> bool:
    """Whether the class's kubeReserved and systemReserved leave some CPU and memory. Else the kubelet cannot start."""
    if not (node_class.kubelet.kube_reserved or node_class.kubelet.system_reserved):
        return True
    for_pods = allocatable(node_class, instance_type, capacity(node_class, instance_type, cluster))
    return for_pods[CPU] > 0 and for_pods[MEMORY] > 0


def supports_prefixes(instance_type: InstanceType) -> bool:
    """Whether the type's network interfaces can be assigned address prefixes. Those of Xen types cannot."""
    return instance_type.attributes.get("hypervisor") != "xen"


def capacity(
    node_class: NodeClass, instance_type: InstanceType, cluster: Cluster, seen_memory: int | None = None
) -> Resources:
    """Returns the status.capacity that a node is expected to report.

    `seen_memory` is what a real node of this type and AMI has reported, and replaces the estimate of memory.
    """
    resources = instance_type.devices | {
        CPU: instance_type.vcpu * 1000,
        MEMORY: seen_memory or _estimated_memory(instance_type, cluster),
        PODS: max_pods(node_class, instance_type, cluster),
        EPHEMERAL_STORAGE: _ephemeral_storage(node_class, instance_type),
    }
    if node_class.interfaces:
        resources[EFA] = node_class.efa_interface_count
    if node_class.is_windows:
        resources[WINDOWS_ADDRESS] = instance_type.ipv4_per_eni - 1
    elif not cluster.has_overlay_network and (branches := branch_interfaces(instance_type.name)):
        resources[POD_ENI] = branches
    return resources


def kubelet_settings(node_class: NodeClass, instance_type: InstanceType, cluster: Cluster) -> Kubelet:
    """Returns the kubelet settings that user data must hold for the node's allocatable to come out as predicted."""
    kubelet = node_class.kubelet
    pods = max_pods(node_class, instance_type, cluster)
    # Setting one hard eviction threshold switches the defaults of the others off, so they are spelt out.
    thresholds = EVICTION_DEFAULTS | kubelet.eviction_hard if kubelet.eviction_hard else {}
    # Likewise, a kubelet flag that reserves one resource drops the reservations of the others.
    reserved = kubelet.kube_reserved
    if (reserved and node_class.family == AL2) or node_class.is_windows:
        defaults = kube_reserved(node_class, instance_type, pods)
        reserved = {CPU: f"{defaults[CPU]}m", MEMORY: str(defaults[MEMORY]), EPHEMERAL_STORAGE: "1Gi"} | reserved
    return replace(kubelet, max_pods=pods, eviction_hard=thresholds, kube_reserved=reserved)


def kube_reserved(node_class: NodeClass, instance_type: InstanceType, pods: int) -> Resources:
    """Returns the node's kubeReserved: EKS's defaults for a maxPods of `pods`, overridden by the node class's."""
    # Amazon Linux sizes the reserved memory from the ENI limit, whatever maxPods says.
    if node_class.family in (AL2, AL2023):
        pods = instance_type.max_enis * (instance_type.ipv4_per_eni - 1) + _HOST_NETWORK_PODS
    defaults = {CPU: _reserved_cpu(instance_type), MEMORY: (255 + 11 * pods) * MIB, EPHEMERAL_STORAGE: GIB}
    return defaults | {name: parse_amount(name, value) for name, value in node_class.kubelet.kube_reserved.items()}


def allocatable(node_class: NodeClass, instance_type: InstanceType, node_capacity: Resources) -> Resources:
    """Returns a node's capacity less its kubeReserved, systemReserved, hard eviction thresholds and huge pages."""
    kubelet = node_class.kubelet
    reserved = kube_reserved(node_class, instance_type, node_capacity[PODS])
    thresholds = EVICTION_DEFAULTS | kubelet.eviction_hard
    for_pods = dict(node_capacity)
    for resource in (CPU, MEMORY, EPHEMERAL_STORAGE):
        overhead = reserved[resource] + parse_amount(resource, kubelet.system_reserved.get(resource, "0"))
        if signal := _EVICTION_SIGNALS.get(resource):
            overhead += _eviction_margin(thresholds[signal], node_capacity[resource])
        if resource == MEMORY:
            overhead += sum(amount for name, amount in node_capacity.items() if name.startswith(HUGE_PAGES_PREFIX))
        for_pods[resource] = max(node_capacity[resource] - overhead, 0)
    return for_pods


def _gets_prefixes(instance_type: InstanceType, cluster: Cluster) -> bool:
    return (cluster.prefix_delegation or cluster.ipv6) and supports_prefixes(instance_type)


def _estimated_memory(instance_type: InstanceType, cluster: Cluster) -> int:
    """Returns the bytes of memory that the kubelet is expected to see, which is less than EC2 advertises."""
    memory_mib = instance_type.memory_mib
    if instance_type.arch == "arm64":
        memory_mib -= _ARM_RESERVED_MIB
    overhead_mib = round(memory_mib * cluster.vm_memory_overhead, 6)  # so that a float's error is not rounded up
    return (memory_mib - math.ceil(overhead_mib)) * MIB


def _reserved_cpu(instance_type: InstanceType) -> int:
    reserved = 0
    remaining = instance_type.vcpu * 1000
    for tier_millicores, share in _RESERVED_CPU_TIERS:
        reserved += min(remaining, tier_millicores) * share // 10_000
        remaining = max(remaining - tier_millicores, 0)
    return reserved


def _eviction_margin(threshold: str, total: int) -> int:
    """Returns the bytes that an eviction threshold, a quantity or a percentage of `total`, keeps free."""
    if not threshold.endswith("%"):
        return parse_amount(MEMORY, threshold)
    share = Fraction(threshold[:-1]) / 100
    return 0 if share == 1 else math.ceil(total * share)  # to the kubelet, 100% switches the threshold off


def _pod_address_slots(node_class: NodeClass, instance_type: InstanceType, cluster: Cluster) -> int:
    """Returns how many addresses or prefixes the default network card has for pods.

    Each interface keeps its primary address, and an EFA-only or reserved interface has none.
    """
    efa_only = sum(interface.card == 0 and interface.kind == "efa-only" for interface in node_class.interfaces)
    return max(instance_type.max_enis - efa_only - cluster.reserved_enis, 0) * (instance_type.ipv4_per_eni - 1)


def _ephemeral_storage(node_class: NodeClass, instance_type: InstanceType) -> int:
    """Returns the bytes of the disk that holds pods' ephemeral storage."""
    if node_class.instance_store_raid and instance_type.local_disk_gb:
        return instance_type.local_disk_gb * 10**9
    devices = block_devices(node_class)
    default_name = pod_device(node_class)
    candidates = [device for device in devices if device.root]
    candidates += [device for device in devices if device.name == default_name]
    for device in candidates:
        if device.size:
            return device.size
    return (_WINDOWS_DISK_GIB if node_class.is_windows else _DEFAULT_DISK_GIB) * GIB
