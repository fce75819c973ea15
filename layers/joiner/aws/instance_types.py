"""A region's instance types, and the zones that offer each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from joiner.aws.clients import Aws, Json
from joiner.model.ec2.catalog import ON_DEMAND, SPOT, InstanceType
from joiner.model.k8s.quantities import EFA, Resources

ARCHITECTURES = {"x86_64": "amd64", "arm64": "arm64"}
GPU_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "habana": "habana.ai/gaudi"}


def fetch(aws: Aws) -> dict[str, InstanceType]:
    zones = defaultdict(list)
    where = {"LocationType": "availability-zone", "MaxResults": 1000}
    for offering in aws.collect("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings", **where):
        zones[offering["InstanceType"]].append(offering["Location"])
    return from_descriptions(aws.collect("ec2", "describe_instance_types", "InstanceTypes", MaxResults=100), zones)


def from_descriptions(descriptions: Iterable[Json], zones: Mapping[str, Sequence[str]]) -> dict[str, InstanceType]:
    """Leaves out the types that no zone offers, and those that EKS cannot run on, such as Macs."""
    types = {}
    for source in descriptions:
        name = source["InstanceType"]
        known = [each for each in source["ProcessorInfo"]["SupportedArchitectures"] if each in ARCHITECTURES]
        if known and zones.get(name) and "hvm" in source.get("SupportedVirtualizationTypes", ["hvm"]):
            types[name] = _instance_type(source, ARCHITECTURES[known[0]], tuple(sorted(zones[name])))
    return types


def _instance_type(source: Json, arch: str, zones: tuple[str, ...]) -> InstanceType:
    network, ebs = source["NetworkInfo"], source.get("EbsInfo", {})
    return InstanceType(
        name=source["InstanceType"],
        arch=arch,
        vcpu=source["VCpuInfo"]["DefaultVCpus"],
        memory_mib=source["MemoryInfo"]["SizeInMiB"],
        max_enis=_default_card(network).get("MaximumNetworkInterfaces", network["MaximumNetworkInterfaces"]),
        ipv4_per_eni=network["Ipv4AddressesPerInterface"],
        zones=zones,
        capacity_types=tuple(each for each in (SPOT, ON_DEMAND) if each in source.get("SupportedUsageClasses", ())),
        devices=_devices(source),
        attributes=_attributes(source),
        local_disk_gb=_local_nvme_gb(source),
        network_cards=network.get("MaximumNetworkCards", 1),
        placement_strategies=tuple(source.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())),
        nested_virtualization="nested-virtualization" in source["ProcessorInfo"].get("SupportedFeatures", ()),
        ebs_attachments=ebs.get("MaximumEbsAttachments", 27) - (ebs.get("AttachmentLimitType") != "dedicated"),
        enclaves=source.get("NitroEnclavesSupport") == "supported",
    )


def _default_card(network: Json) -> Json:
    index = network.get("DefaultNetworkCardIndex", 0)
    return next((card for card in network.get("NetworkCards", ()) if card["NetworkCardIndex"] == index), {})


def _local_nvme_gb(source: Json) -> int:
    storage = source.get("InstanceStorageInfo", {})
    return 0 if storage.get("NvmeSupport") == "unsupported" else int(storage.get("TotalSizeInGB", 0))


def _devices(source: Json) -> Resources:
    devices = {EFA: source["NetworkInfo"].get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)}
    for gpu in source.get("GpuInfo", {}).get("Gpus", ()):
        if resource := GPU_RESOURCES.get(gpu["Manufacturer"].lower()):
            devices[resource] = gpu.get("Count", 0)
    for device in source.get("NeuronInfo", {}).get("NeuronDevices", ()):
        devices["aws.amazon.com/neuron"] = device["Count"]
        devices["aws.amazon.com/neuroncore"] = device["Count"] * device.get("CoreInfo", {}).get("Count", 0)
    return {name: count for name, count in devices.items() if count}


def _attributes(source: Json) -> dict[str, str]:
    processor, network, ebs = source["ProcessorInfo"], source["NetworkInfo"], source.get("EbsInfo", {})
    bandwidth = sum(card.get("BaselineBandwidthInGbps", 0) for card in network.get("NetworkCards", ()))
    values = {
        "hypervisor": source.get("Hypervisor", ""),
        "encryption-in-transit-supported": network.get("EncryptionInTransitSupported", False),
        "cpu-manufacturer": processor.get("Manufacturer"),
        "cpu-sustained-clock-speed-mhz": round(processor.get("SustainedClockSpeedInGhz", 0) * 1000) or None,
        "local-nvme": _local_nvme_gb(source) or None,
        "network-bandwidth": round(bandwidth * 1000) or None,
    }
    if ebs.get("EbsOptimizedSupport") == "default":
        values["ebs-bandwidth"] = ebs.get("EbsOptimizedInfo", {}).get("MaximumBandwidthInMbps")
    for gpu in source.get("GpuInfo", {}).get("Gpus", ())[:1]:
        values |= {f"gpu-{field.lower()}": gpu.get(field) for field in ("Name", "Manufacturer", "Count")}
        values["gpu-memory"] = gpu.get("MemoryInfo", {}).get("SizeInMiB")
    neuron = source.get("NeuronInfo", {}).get("NeuronDevices")
    for device in (neuron or source.get("InferenceAcceleratorInfo", {}).get("Accelerators", ()))[:1]:
        values |= {f"accelerator-{field.lower()}": device.get(field) for field in ("Name", "Count")}
        values["accelerator-manufacturer"] = device.get("Manufacturer", "aws")
    return {name: str(value).lower().replace(" ", "-") for name, value in values.items() if value is not None}
