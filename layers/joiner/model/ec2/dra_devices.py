"""The devices that NVIDIA's DRA driver and DRANET will publish on an instance type, as far as the catalogue tells."""

from typing import NamedTuple

from joiner.model.ec2.catalog import InstanceType
from joiner.model.k8s.devices import Device
from joiner.model.k8s.quantities import EFA, divide_rounding_up

NVIDIA_DRIVER = "gpu.nvidia.com"
EFA_DRIVER = "dra.net"
EFA_ATTRIBUTE = (f"{EFA_DRIVER}/pciDevice", "Elastic Fabric Adapter (EFA)")  # DRANET publishes other interfaces too
# What the device plugin calls each driver's devices. A node runs one or the other.
PLUGIN_RESOURCES = {NVIDIA_DRIVER: "nvidia.com/gpu", EFA_DRIVER: EFA}
# The DeviceClasses that the drivers' Helm charts create.
DEFAULT_CLASSES = {
    NVIDIA_DRIVER: (f'device.driver == "{NVIDIA_DRIVER}" && device.attributes["{NVIDIA_DRIVER}"].type == "gpu"',),
    "efa.networking.k8s.aws": (
        f'device.driver == "{EFA_DRIVER}" && device.attributes["{EFA_DRIVER}"].pciDevice == "{EFA_ATTRIBUTE[1]}"',
    ),
}
_EFA_DEVICE = Device(
    EFA_DRIVER, (EFA_ATTRIBUTE, (f"{EFA_DRIVER}/pciVendor", "Amazon.com, Inc."), (f"{EFA_DRIVER}/rdma", True))
)


class _Gpu(NamedTuple):
    """What the driver reports of a model of GPU, and EC2 does not."""

    product_name: str  # {gib} stands for its memory
    architecture: str
    compute_capability: str
    brand: str = "Nvidia"
    memory_mib: int | None = None  # where the driver reports less than EC2 does


# By the value of the label karpenter.k8s.aws/instance-gpu-name.
_GPUS = {
    "v100": _Gpu("Tesla V100-SXM2-{gib}GB", "Volta", "7.0.0", brand="Tesla"),
    "t4": _Gpu("Tesla T4", "Turing", "7.5.0", memory_mib=15360),
    "t4g": _Gpu("NVIDIA T4G", "Turing", "7.5.0", memory_mib=15360),
    "a100": _Gpu("NVIDIA A100-SXM4-{gib}GB", "Ampere", "8.0.0"),
    "a10g": _Gpu("NVIDIA A10G", "Ampere", "8.6.0"),
    "l4": _Gpu("NVIDIA L4", "Ada Lovelace", "8.9.0"),
    "l40s": _Gpu("NVIDIA L40S", "Ada Lovelace", "8.9.0"),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", "Hopper", "9.0.0", memory_mib=81152),
    "h200": _Gpu("NVIDIA H200", "Hopper", "9.0.0", memory_mib=143771),
    "b200": _Gpu("NVIDIA B200", "Blackwell", "10.0.0"),
    "b300": _Gpu("NVIDIA B300 SXM6 AC", "Blackwell", "10.3.0"),
    "rtx-pro-server-6000": _Gpu(
        "NVIDIA RTX PRO 6000 Blackwell Server Edition", "Blackwell", "12.0.0", memory_mib=97887
    ),
}


def predicted_devices(instance_type: InstanceType) -> dict[str, list[Device]]:
    """Returns the type's GPUs and EFAs by driver. A model of GPU that is not in the table has only type and memory."""
    devices = {}
    if gpu_count := instance_type.devices.get(PLUGIN_RESOURCES[NVIDIA_DRIVER]):
        devices[NVIDIA_DRIVER] = [_gpu_device(instance_type)] * gpu_count
    if efa_count := len(instance_type.efa_cards):
        devices[EFA_DRIVER] = [_EFA_DEVICE] * efa_count
    return devices


def _gpu_device(instance_type: InstanceType) -> Device:
    memory_mib = int(instance_type.attributes.get("gpu-memory", 0))
    attributes = {"type": "gpu"}
    versions = {}
    if gpu := _GPUS.get(instance_type.attributes.get("gpu-name", "")):
        memory_mib = min(memory_mib, gpu.memory_mib or memory_mib)
        gib = divide_rounding_up(memory_mib, 1024)
        attributes["architecture"] = gpu.architecture
        versions["cudaComputeCapability"] = gpu.compute_capability
        if instance_type.attributes.get("gpu-count") == "0":  # a fraction of a GPU, which is named after its profile
            attributes["productName"] = f"{gpu.product_name}-{gib}Q"
        else:
            attributes |= {"productName": gpu.product_name.format(gib=gib), "brand": gpu.brand}
    return Device(
        NVIDIA_DRIVER,
        tuple((f"{NVIDIA_DRIVER}/{name}", value) for name, value in sorted(attributes.items())),
        tuple((f"{NVIDIA_DRIVER}/{name}", value) for name, value in versions.items()),
        ((f"{NVIDIA_DRIVER}/memory", f"{memory_mib}Mi"),),
    )
