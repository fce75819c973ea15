"""AMI aliases such as al2023@latest: the SSM parameters that name each family's AMIs, and the types that each suits."""

from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import Requirement, Term

AL2_ENDED_MESSAGE = (
    "AWS publishes no AL2 images after Kubernetes 1.32; "
    "use `amiSelectorTerms: [{alias: al2023@latest}]` in place of the AL2 family, or pin an image by id"
)

_X86 = Requirement(labels.ARCH, "In", ("amd64",))
_ARM = Requirement(labels.ARCH, "In", ("arm64",))
NVIDIA = Requirement(labels.GPU_MANUFACTURER, "In", ("nvidia",))
_NO_NVIDIA = Requirement(labels.GPU_MANUFACTURER, "NotIn", ("nvidia",))
NEURON = Requirement(labels.ACCELERATOR_COUNT, "Exists")
_NO_NEURON = Requirement(labels.ACCELERATOR_COUNT, "DoesNotExist")


def alias_parameters(family: str, release: str, version: str) -> dict[str, Term]:
    """Returns the SSM parameters of one release of an AMI family, for one Kubernetes version.

    Each parameter's name maps to the requirements that its AMI has of an instance type. The order matters, as a type
    gets the first AMI that suits it.
    """
    if family == AL2023:
        return _al2023_parameters(release, version)
    if family == AL2:
        return _al2_parameters(release, version)
    if family == BOTTLEROCKET:
        return _bottlerocket_parameters(release, version)
    year = family.removeprefix("Windows")
    image = f"Windows_Server-{year}-English-Core-EKS_Optimized-{version}"
    return {f"/aws/service/ami-windows-latest/{image}/image_id": (_X86,)}


def _al2023_parameters(release: str, version: str) -> dict[str, Term]:
    def parameter(arch: str, variant: str) -> str:
        folder = f"amazon-linux-2023/{arch}/{variant}"
        return _amazon_linux_parameter(folder, f"node-al2023-{arch}-{variant}", release, version)

    return {
        parameter("x86_64", "standard"): (_X86, _NO_NVIDIA, _NO_NEURON),
        parameter("arm64", "standard"): (_ARM, _NO_NVIDIA, _NO_NEURON),
        parameter("x86_64", "nvidia"): (_X86, NVIDIA),
        parameter("arm64", "nvidia"): (_ARM, NVIDIA),
        parameter("x86_64", "neuron"): (_X86, NEURON),
    }


def _al2_parameters(release: str, version: str) -> dict[str, Term]:
    def parameter(folder: str, image: str) -> str:
        return _amazon_linux_parameter(folder, image, release, version)

    return {
        parameter("amazon-linux-2", "node"): (_X86, _NO_NVIDIA, _NO_NEURON),
        parameter("amazon-linux-2-arm64", "arm64-node"): (_ARM, _NO_NVIDIA, _NO_NEURON),
        parameter("amazon-linux-2-gpu", "gpu-node"): (_X86,),  # for both NVIDIA and Neuron
    }


def _amazon_linux_parameter(folder: str, image: str, release: str, version: str) -> str:
    build = "recommended" if release == "latest" else f"amazon-eks-{image}-{version}-{release}"
    return f"/aws/service/eks/optimized-ami/{version}/{folder}/{build}/image_id"


def _bottlerocket_parameters(release: str, version: str) -> dict[str, Term]:
    def parameter(arch: str, variant: str = "") -> str:
        return f"/aws/service/bottlerocket/aws-k8s-{version}{variant}/{arch}/{release.removeprefix('v')}/image_id"

    return {
        parameter("x86_64"): (_X86, _NO_NVIDIA),
        parameter("x86_64", "-nvidia"): (_X86, NVIDIA),
        parameter("arm64"): (_ARM, _NO_NVIDIA),
        parameter("arm64", "-nvidia"): (_ARM, NVIDIA),
    }
