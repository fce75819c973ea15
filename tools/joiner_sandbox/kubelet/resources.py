"""Computes a node's capacity and allocatable as a kubelet would, from the instance and its user data alone."""

import math
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.kubelet.boot import Boot

_DATA_DEVICE = {"Bottlerocket": "/dev/xvdb", "Windows": "/dev/sda1"}
_MIB = 2**20


def node_resources(machine: Machine, boot: Boot, memory_loss: float) -> tuple[dict[str, str], dict[str, str]]:
    """Capacity and allocatable. `memory_loss` is the share of memory that the hypervisor and kernel keep."""
    kind, config = machine.description, boot.config
    cores, network = kind["VCpuInfo"]["DefaultVCpus"], kind["NetworkInfo"]
    cards = network["NetworkCards"]
    by_addresses = (
        cards[network["DefaultNetworkCardIndex"]]["MaximumNetworkInterfaces"]
        * (network["Ipv4AddressesPerInterface"] - 1)
        + 2
    )
    pods = config.get("maxPods") or by_addresses
    if config.get("podsPerCore"):
        pods = min(pods, config["podsPerCore"] * cores)
    memory = kind["MemoryInfo"]["SizeInMiB"] - 64 * (machine.image.arch == "arm64")
    capacity = {
        "cpu": Decimal(cores),
        "memory": Decimal(math.floor(memory * (1 - Decimal(str(memory_loss)))) * _MIB),
        "ephemeral-storage": Decimal(_disk(machine, boot)),
    }
    reserved = {
        "cpu": f"{60 + 10 * (cores > 1) + 5 * min(max(cores - 2, 0), 2) + int(2.5 * max(cores - 4, 0))}m",
        "memory": f"{255 + 11 * (by_addresses if boot.system.startswith('AL2') else pods)}Mi",
        "ephemeral-storage": "1Gi",
    } | config.get("kubeReserved", {})
    # Setting any hard threshold switches off the defaults of the others.
    thresholds = config.get("evictionHard") or {"memory.available": "100Mi", "nodefs.available": "10%"}
    margins = {
        "memory": thresholds.get("memory.available", "0"),
        "ephemeral-storage": thresholds.get("nodefs.available", "0"),
    }
    allocatable = {}
    for name, total in capacity.items():
        margin = margins.get(name, "0")
        held = math.ceil(total * (Decimal(margin[:-1]) % 100) / 100) if margin.endswith("%") else parse_quantity(margin)
        held += parse_quantity(reserved[name]) + parse_quantity(config.get("systemReserved", {}).get(name, "0"))
        allocatable[name] = f"{total - held:f}" if total > held else "0"
    return {name: f"{total:f}" for name, total in capacity.items()} | {"pods": str(pods)}, allocatable | {
        "pods": str(pods)
    }


def device_resources(machine: Machine) -> dict[str, str]:
    """What device plugins advertise, where the image has their drivers."""
    kind, drivers = machine.description, machine.image.drivers
    devices = {
        "vpc.amazonaws.com/efa": sum(
            each.get("InterfaceType", "").startswith("efa") for each in machine.template["NetworkInterfaces"]
        )
    }
    for gpu in kind.get("GpuInfo", {}).get("Gpus", ()):
        if gpu["Manufacturer"] != "NVIDIA" or "nvidia" in drivers:
            devices[f"{gpu['Manufacturer'].lower()}.com/gpu"] = gpu.get("LogicalGpuCount", gpu.get("Count", 0))
    for device in kind.get("NeuronInfo", {}).get("NeuronDevices", ()) if "neuron" in drivers else ():
        devices["aws.amazon.com/neuron"] = device["Count"]
        devices["aws.amazon.com/neuroncore"] = device["Count"] * device["CoreInfo"]["Count"]
    if machine.image.system == "Windows":
        devices["vpc.amazonaws.com/PrivateIPv4Address"] = kind["NetworkInfo"]["Ipv4AddressesPerInterface"] - 1
    return {name: str(count) for name, count in devices.items() if count}


def attach_limit(machine: Machine) -> int:
    volumes = machine.description["EbsInfo"].get("MaximumEbsAttachments", 27)
    return int(volumes) - max(len(machine.template.get("BlockDeviceMappings", ())), 1)


def _disk(machine: Machine, boot: Boot) -> int:
    local = machine.description.get("InstanceStorageInfo", {})
    if boot.raid and local.get("NvmeSupport", "unsupported") != "unsupported":
        return int(local["TotalSizeInGB"]) * 10**9
    sizes = {
        each["DeviceName"]: each["Ebs"].get("VolumeSize") for each in machine.template.get("BlockDeviceMappings", ())
    }
    return (
        int(sizes.get(_DATA_DEVICE.get(boot.system, "/dev/xvda")) or (50 if boot.system == "Windows" else 20)) * 2**30
    )
