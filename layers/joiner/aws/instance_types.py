"""Reading a region's instance types, and the zones that offer each type.

In this module, a `description` is an instance type as DescribeInstanceTypes returns it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from joiner.aws.clients import Aws, Json
from joiner.model.ec2.catalog import ON_DEMAND, SPOT, InstanceType
from joiner.model.k8s.quantities import EFA, Resources

# EC2's names for the architectures that EKS runs on, with Kubernetes' names.
ARCHITECTURES = {"x86_64": "amd64", "arm64": "arm64"}
# The extended resource that each manufacturer's device plugin advertises.
GPU_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "habana": "habana.ai/gaudi"}


def fetch(aws: Aws) -> dict[str, InstanceType]:
    """Returns the region's instance types, by name."""
    offerings = aws.collect(
        "ec2",
        "describe_instance_type_offerings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        MaxResults=1000,
    )
    zones = defaultdict(list)
    for offering in offerings:
        zones[offering["InstanceType"]].append(offering["Location"])
    descriptions = aws.collect("ec2", "describe_instance_types", "InstanceTypes", MaxResults=100)
    return from_descriptions(descriptions, zones)


def from_descriptions(descriptions: Iterable[Json], zones: Mapping[str, Sequence[str]]) -> dict[str, InstanceType]:
    """Returns the described instance types by name, given the zones that offer each type.

    Leaves out the types that no zone offers, and the types that EKS cannot run on, such as Macs.
    """
    instance_types = {}
    for description in descriptions:
        name = description["InstanceType"]
        supported = description["ProcessorInfo"]["SupportedArchitectures"]
        architectures = [ARCHITECTURES[arch] for arch in supported if arch in ARCHITECTURES]
        is_hvm = "hvm" in description.get("SupportedVirtualizationTypes", ["hvm"])
        if architectures and is_hvm and zones.get(name):
            instance_types[name] = _instance_type(description, architectures[0], tuple(sorted(zones[name])))
    return instance_types


def _instance_type(description: Json, arch: str, zones: tuple[str, ...]) -> InstanceType:
    network = description["NetworkInfo"]
    usage_classes = description.get("SupportedUsageClasses", ())
    return InstanceType(
        name=description["InstanceType"],
        arch=arch,
        vcpu=description["VCpuInfo"]["DefaultVCpus"],
        memory_mib=description["MemoryInfo"]["SizeInMiB"],
        max_enis=_default_network_card(network).get("MaximumNetworkInterfaces", network["MaximumNetworkInterfaces"]),
        ipv4_per_eni=network["Ipv4AddressesPerInterface"],
        zones=zones,
        capacity_types=tuple(capacity_type for capacity_type in (SPOT, ON_DEMAND) if capacity_type in usage_classes),
        devices=_extended_resources(description),
        attributes=_label_values(description),
        local_disk_gb=_local_nvme_gb(description),
        network_cards=network.get("MaximumNetworkCards", 1),
        placement_strategies=tuple(description.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())),
        nested_virtualization="nested-virtualization" in description["ProcessorInfo"].get("SupportedFeatures", ()),
        ebs_attachments=_ebs_attachments(description),
        enclaves=description.get("NitroEnclavesSupport") == "supported",
        cards_without_efa=_cards_without_efa(network),
    )


def _cards_without_efa(network: Json) -> tuple[int, ...]:
    cards = network.get("NetworkCards", ()) if "EfaInfo" in network else ()
    return tuple(card["NetworkCardIndex"] for card in cards if "efa" not in card.get("InterfaceTypes", ["efa"]))


def _bandwidth_gbps(network: Json) -> float:
    """Returns the type's baseline bandwidth. Several network cards can add up to more than the instance may use."""
    total: float = sum(card.get("BaselineBandwidthInGbps", 0) for card in network.get("NetworkCards", ()))
    if stated := re.fullmatch(r"(?:([0-9]+)x )?([0-9.]+) Gigabit", network.get("NetworkPerformance", "")):
        return min(total, int(stated[1] or 1) * float(stated[2]))
    return total


def _default_network_card(network: Json) -> Json:
    index = network.get("DefaultNetworkCardIndex", 0)
    return next((card for card in network.get("NetworkCards", ()) if card["NetworkCardIndex"] == index), {})


def _ebs_attachments(description: Json) -> int:
    """Returns how many EBS volumes can be attached once the node has its first two network interfaces."""
    ebs = description.get("EbsInfo", {})
    limit: int = ebs.get("MaximumEbsAttachments", 27)
    if ebs.get("AttachmentLimitType") == "dedicated":
        return limit
    return limit - 1  # the limit is shared with network interfaces, and EC2's figure allows for only the first


def _local_nvme_gb(description: Json) -> int:
    storage = description.get("InstanceStorageInfo", {})
    if storage.get("NvmeSupport") == "unsupported":
        return 0
    return int(storage.get("TotalSizeInGB", 0))


def _extended_resources(description: Json) -> Resources:
    """Returns the counts of the type's EFA interfaces, GPUs and Neuron devices, by Kubernetes resource name."""
    counts = {EFA: description["NetworkInfo"].get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)}
    for gpu in description.get("GpuInfo", {}).get("Gpus", ()):
        if resource := GPU_RESOURCES.get(gpu["Manufacturer"].lower()):
            counts[resource] = gpu.get("Count") or gpu.get("LogicalGpuCount", 0)  # a fractional GPU has a Count of 0
    for device in description.get("NeuronInfo", {}).get("NeuronDevices", ()):
        counts["aws.amazon.com/neuron"] = device["Count"]
        counts["aws.amazon.com/neuroncore"] = device["Count"] * device.get("CoreInfo", {}).get("Count", 0)
    return {resource: count for resource, count in counts.items() if count}


def _label_values(description: Json) -> dict[str, str]:
    """Returns the karpenter.k8s.aws/instance-* labels that describe the type's hardware, keyed without that prefix."""
    processor = description["ProcessorInfo"]
    network = description["NetworkInfo"]
    ebs = description.get("EbsInfo", {})
    # A value of None leaves the label out.
    values = {
        "hypervisor": description.get("Hypervisor", ""),
        "encryption-in-transit-supported": network.get("EncryptionInTransitSupported", False),
        "cpu-manufacturer": processor.get("Manufacturer"),
        "cpu-sustained-clock-speed-mhz": round(processor.get("SustainedClockSpeedInGhz", 0) * 1000) or None,
        "local-nvme": _local_nvme_gb(description) or None,
        "network-bandwidth": round(_bandwidth_gbps(network) * 1000) or None,
    }
    if ebs.get("EbsOptimizedSupport") == "default":
        values["ebs-bandwidth"] = ebs.get("EbsOptimizedInfo", {}).get("MaximumBandwidthInMbps")
    if gpus := description.get("GpuInfo", {}).get("Gpus"):
        gpu = gpus[0]
        values["gpu-name"] = gpu.get("Name")
        values["gpu-manufacturer"] = gpu.get("Manufacturer")
        values["gpu-count"] = gpu.get("Count")
        values["gpu-memory"] = gpu.get("MemoryInfo", {}).get("SizeInMiB")
    neuron_devices = description.get("NeuronInfo", {}).get("NeuronDevices")
    accelerators = neuron_devices or description.get("InferenceAcceleratorInfo", {}).get("Accelerators")
    if accelerators:
        accelerator = accelerators[0]
        values["accelerator-name"] = accelerator.get("Name")
        values["accelerator-count"] = accelerator.get("Count")
        values["accelerator-manufacturer"] = accelerator.get("Manufacturer", "aws")
    return {name: str(value).lower().replace(" ", "-") for name, value in values.items() if value is not None}
