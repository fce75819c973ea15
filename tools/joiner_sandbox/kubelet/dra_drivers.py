"""Stands in for NVIDIA's DRA driver and for DRANET: the ResourceSlices that they publish for an instance.

A driver runs once the cluster has its DeviceClass, which its Helm chart would create. Its device plugin then does not.
"""

from collections.abc import Iterator

from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.kube_client import Object

NVIDIA = "gpu.nvidia.com"
DRANET = "dra.net"
# By DeviceClass: the driver, and the extended resource of the device plugin that it takes the place of.
DRIVERS = {NVIDIA: (NVIDIA, "nvidia.com/gpu"), "efa.networking.k8s.aws": (DRANET, "vpc.amazonaws.com/efa")}
# By EC2's name for a GPU: productName, architecture, cudaComputeCapability, and its memory in MiB if EC2's differs.
_MODELS = {
    "T4": ("Tesla T4", "Turing", "7.5.0", 15360),
    "A10G": ("NVIDIA A10G", "Ampere", "8.6.0", 23028),
    "L4": ("NVIDIA L4", "Ada Lovelace", "8.9.0", 23034),
    "L40S": ("NVIDIA L40S", "Ada Lovelace", "8.9.0", 46068),
    "A100": ("NVIDIA A100-SXM4-{gib}GB", "Ampere", "8.0.0", None),
    "H100": ("NVIDIA H100 80GB HBM3", "Hopper", "9.0.0", 81559),
    "H200": ("NVIDIA H200", "Hopper", "9.0.0", 143771),
}


def resource_slice(machine: Machine, node_uid: str, driver: str) -> Object | None:
    """Returns the driver's slice for the instance, or None if the driver finds no device there."""
    devices = list(_gpus(machine) if driver == NVIDIA else _interfaces(machine))
    if not devices:
        return None
    owner = {"apiVersion": "v1", "kind": "Node", "name": machine.hostname, "uid": node_uid, "controller": True}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"generateName": f"{machine.instance_id}-{driver}-", "ownerReferences": [owner]},
        "spec": {
            "driver": driver,
            "nodeName": machine.hostname,
            "pool": {"name": machine.hostname, "generation": 1, "resourceSliceCount": 1},
            "devices": devices,
        },
    }


def _gpus(machine: Machine) -> Iterator[Object]:
    for gpu in machine.description.get("GpuInfo", {}).get("Gpus", ()):
        if gpu["Manufacturer"] != "NVIDIA" or "nvidia" not in machine.image.drivers:
            continue
        listed_mib = gpu["MemoryInfo"]["SizeInMiB"]
        unknown = (f"NVIDIA {gpu['Name']}", "Unknown", "0.0.0", None)
        product, architecture, capability, mib = _MODELS.get(gpu["Name"], unknown)
        for index in range(gpu.get("LogicalGpuCount") or gpu["Count"]):
            attributes = {
                "type": {"string": "gpu"},
                "uuid": {"string": f"GPU-{machine.instance_id}-{index}"},
                "productName": {"string": product.format(gib=listed_mib // 1024)},
                "brand": {"string": "Nvidia"},
                "architecture": {"string": architecture},
                "cudaComputeCapability": {"version": capability},
                "driverVersion": {"version": "580.82.7"},
                "cudaDriverVersion": {"version": "13.0.0"},
                "resource.kubernetes.io/pcieRoot": {"string": f"pci0000:{index:02x}"},
            }
            memory = mib if mib and gpu["Count"] else listed_mib
            yield {"name": f"gpu-{index}", "attributes": attributes, "capacity": {"memory": {"value": f"{memory}Mi"}}}


def _interfaces(machine: Machine) -> Iterator[Object]:
    """Yields an ENA for each network interface that has one, and an EFA for each that has that."""
    for index, interface in enumerate(machine.template["NetworkInterfaces"]):
        kind = interface.get("InterfaceType", "interface")
        adapters = {"Elastic Network Adapter (ENA)": kind != "efa-only", "Elastic Fabric Adapter (EFA)": "efa" in kind}
        for function, name in enumerate(name for name, is_present in adapters.items() if is_present):
            attributes = {
                "dra.net/pciDevice": {"string": name},
                "dra.net/pciVendor": {"string": "Amazon.com, Inc."},
                "dra.net/pciAddress": {"string": f"0000:{index:02x}:00.{function}"},
                "dra.net/rdma": {"bool": "EFA" in name},
                "dra.net/numaNode": {"int": 0},
            }
            yield {"name": f"pci-0000-{index:02x}-00-{function}", "attributes": attributes}
