"""A node's capacity, and how much of it the kubelet leaves for pods."""

import math
from fractions import Fraction

from msgspec.structs import replace

from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET, CUSTOM, BlockDevice, Kubelet, NodeClass
from joiner.model.ec2.catalog import InstanceType
from joiner.model.k8s.quantities import CPU, EFA, EPHEMERAL_STORAGE, GIB, MEMORY, MIB, PODS, Resources, parse_amount

_VM_MEMORY_OVERHEAD = Fraction(75, 1000)
_ARM_RESERVED_MIB = 64
_RESERVED_CPU_TIERS = ((1000, 600), (1000, 100), (2000, 50), (10**9, 25))  # (millicores, share in 10,000ths)
_KUBERNETES_MAX_PODS = 110
_ADDRESSES_PER_PREFIX = 16
_DEFAULT_DISK_GIB = 20

EVICTION_DEFAULTS = {"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"}


def block_devices(node_class: NodeClass) -> tuple[BlockDevice, ...]:
    if node_class.block_devices or node_class.family == CUSTOM:
        return node_class.block_devices
    if node_class.is_windows:
        sizes = {"/dev/sda1": 50}
    elif node_class.family == BOTTLEROCKET:
        sizes = {"/dev/xvda": 4, "/dev/xvdb": _DEFAULT_DISK_GIB}
    else:
        sizes = {"/dev/xvda": _DEFAULT_DISK_GIB}
    return tuple(
        BlockDevice(name, {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True}) for name, size in sizes.items()
    )


def max_pods(node_class: NodeClass, kind: InstanceType, cluster: Cluster) -> int:
    kubelet = node_class.kubelet
    if kubelet.max_pods:  # the kubelet reads 0 as unset
        pods = kubelet.max_pods
    elif node_class.is_windows:
        pods = _KUBERNETES_MAX_PODS
    elif (cluster.prefix_delegation or cluster.ipv6) and supports_prefixes(kind) and node_class.family != CUSTOM:
        # The ceilings are the ones that EKS recommends, and gives its managed node groups.
        pods = min(
            (_addressable_pods(node_class, kind) - 2) * _ADDRESSES_PER_PREFIX + 2, 250 if kind.vcpu > 30 else 110
        )
    else:
        pods = _addressable_pods(node_class, kind)
    if kubelet.pods_per_core and node_class.family != BOTTLEROCKET:
        pods = min(pods, kubelet.pods_per_core * kind.vcpu)
    return pods


def supports_prefixes(kind: InstanceType) -> bool:
    return kind.attributes.get("hypervisor") != "xen"


def capacity(node_class: NodeClass, kind: InstanceType, cluster: Cluster, seen_memory: int | None = None) -> Resources:
    """`seen_memory` is what a real node of this type and image reported; it replaces the estimate."""
    advertised = kind.memory_mib - (_ARM_RESERVED_MIB if kind.arch == "arm64" else 0)
    resources = kind.devices | {
        CPU: kind.vcpu * 1000,
        MEMORY: seen_memory or (advertised - math.ceil(advertised * _VM_MEMORY_OVERHEAD)) * MIB,
        PODS: max_pods(node_class, kind, cluster),
        EPHEMERAL_STORAGE: _disk(node_class, kind),
    }
    if node_class.interfaces:
        resources[EFA] = sum(interface.kind == "efa-only" for interface in node_class.interfaces)
    if node_class.is_windows:
        resources["vpc.amazonaws.com/PrivateIPv4Address"] = kind.ipv4_per_eni - 1
    return resources


def kubelet_settings(node_class: NodeClass, kind: InstanceType, cluster: Cluster) -> Kubelet:
    """What user data must say for the node to come out as predicted."""
    kubelet, pods = node_class.kubelet, max_pods(node_class, kind, cluster)
    # Setting one hard threshold would switch off the others, and a flag for one reservation would too.
    thresholds = EVICTION_DEFAULTS | kubelet.eviction_hard if kubelet.eviction_hard else {}
    reserved = kubelet.kube_reserved
    if (reserved and node_class.family == AL2) or node_class.is_windows:
        default = kube_reserved(node_class, kind, pods)
        reserved = {CPU: f"{default[CPU]}m", MEMORY: str(default[MEMORY]), EPHEMERAL_STORAGE: "1Gi"} | reserved
    return replace(kubelet, max_pods=pods, eviction_hard=thresholds, kube_reserved=reserved)


def kube_reserved(node_class: NodeClass, kind: InstanceType, pods: int) -> Resources:
    # Amazon Linux sizes this from the ENI limit, whatever maxPods says.
    if node_class.family in (AL2, AL2023):
        pods = kind.max_enis * (kind.ipv4_per_eni - 1) + 2
    cpu, left = 0, kind.vcpu * 1000
    for width, share in _RESERVED_CPU_TIERS:
        cpu += min(left, width) * share // 10_000
        left = max(left - width, 0)
    defaults = {CPU: cpu, MEMORY: (255 + 11 * pods) * MIB, EPHEMERAL_STORAGE: GIB}
    return defaults | {name: parse_amount(name, value) for name, value in node_class.kubelet.kube_reserved.items()}


def allocatable(node_class: NodeClass, kind: InstanceType, total: Resources) -> Resources:
    kubelet = node_class.kubelet
    reserved = kube_reserved(node_class, kind, total[PODS])
    thresholds = EVICTION_DEFAULTS | kubelet.eviction_hard
    room = dict(total)
    for resource, signal in ((CPU, ""), (MEMORY, "memory.available"), (EPHEMERAL_STORAGE, "nodefs.available")):
        held = reserved[resource] + parse_amount(resource, kubelet.system_reserved.get(resource, "0"))
        if signal:
            held += _eviction_margin(thresholds[signal], total[resource])
        room[resource] = max(total[resource] - held, 0)
    return room


def _eviction_margin(threshold: str, total: int) -> int:
    if not threshold.endswith("%"):
        return parse_amount(MEMORY, threshold)
    share = Fraction(threshold[:-1]) / 100
    return 0 if share == 1 else math.ceil(total * share)  # to the kubelet, 100% switches the threshold off


def _addressable_pods(node_class: NodeClass, kind: InstanceType) -> int:
    enis = kind.max_enis - sum(each.card == 0 and each.kind == "efa-only" for each in node_class.interfaces)
    return enis * (kind.ipv4_per_eni - 1) + 2


def pod_device(node_class: NodeClass) -> str:
    """The device that the family's images keep pods on."""
    if node_class.family == CUSTOM:
        return node_class.block_devices[-1].name if node_class.block_devices else ""
    return "/dev/sda1" if node_class.is_windows else "/dev/xvdb" if node_class.family == BOTTLEROCKET else "/dev/xvda"


def _disk(node_class: NodeClass, kind: InstanceType) -> int:
    if node_class.instance_store_raid and kind.local_disk_gb:
        return kind.local_disk_gb * 10**9
    devices = block_devices(node_class)
    usual = pod_device(node_class)
    sizes = [device.size for device in devices if device.root] + [
        device.size for device in devices if device.name == usual
    ]
    return next(filter(None, sizes), (50 if node_class.is_windows else _DEFAULT_DISK_GIB) * GIB)
