"""Where AWS publishes each family's images, and which instance types each image suits."""

from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import Requirement, Term

AL2_ENDED = (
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
    """SSM parameter names for one release on one Kubernetes version. The first that suits a type is used."""
    eks = f"/aws/service/eks/optimized-ami/{version}"

    def build(name: str) -> str:
        return "recommended" if release == "latest" else f"amazon-eks-{name}-{version}-{release}"

    if family == AL2023:
        variants = {
            ("x86_64", "standard"): (_X86, _NO_NVIDIA, _NO_NEURON),
            ("arm64", "standard"): (_ARM, _NO_NVIDIA, _NO_NEURON),
            ("x86_64", "nvidia"): (_X86, NVIDIA),
            ("arm64", "nvidia"): (_ARM, NVIDIA),
            ("x86_64", "neuron"): (_X86, NEURON),
        }
        return {
            f"{eks}/amazon-linux-2023/{arch}/{variant}/{build(f'node-al2023-{arch}-{variant}')}/image_id": suits
            for (arch, variant), suits in variants.items()
        }
    if family == AL2:
        return {
            f"{eks}/amazon-linux-2/{build('node')}/image_id": (_X86, _NO_NVIDIA, _NO_NEURON),
            f"{eks}/amazon-linux-2-arm64/{build('arm64-node')}/image_id": (_ARM, _NO_NVIDIA, _NO_NEURON),
            f"{eks}/amazon-linux-2-gpu/{build('gpu-node')}/image_id": (_X86,),  # both NVIDIA and Neuron
        }
    if family == BOTTLEROCKET:
        return {
            f"/aws/service/bottlerocket/aws-k8s-{version}{variant}/{arch}/{release.removeprefix('v')}/image_id": (
                cpu,
                gpu,
            )
            for arch, cpu in (("x86_64", _X86), ("arm64", _ARM))
            for variant, gpu in (("", _NO_NVIDIA), ("-nvidia", NVIDIA))
        }
    year = family.removeprefix("Windows")
    return {
        f"/aws/service/ami-windows-latest/Windows_Server-{year}-English-Core-EKS_Optimized-{version}/image_id": (_X86,)
    }
