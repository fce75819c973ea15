"""Machine images, and the public SSM parameters that name AWS's own."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from moto.ec2.models.amis import Ami

from joiner.aws.clients import Json

_EKS = r"/aws/service/eks/optimized-ami/1\.(?P<minor>\d+)"
_PUBLIC = {
    "AL2023": rf"{_EKS}/amazon-linux-2023/(?P<arch>x86_64|arm64)/(?P<driver>standard|nvidia|(?<=x86_64/)neuron)"
    r"/(recommended|amazon-eks-node-al2023-(?P=arch)-(?P=driver)-1\.(?P=minor)-v\d{8})/image_id",
    "AL2": rf"{_EKS}/amazon-linux-2(-(?P<arch>arm64)|-(?P<driver>gpu))?"
    r"/(recommended|amazon-eks-(arm64-|gpu-)?node-1\.(?P=minor)-v\d{8})/image_id",
    "Bottlerocket": r"/aws/service/bottlerocket/aws-k8s-1\.(?P<minor>\d+)(-(?P<driver>nvidia))?/(?P<arch>x86_64|arm64)"
    r"/(latest|\d+\.\d+\.\d+)/image_id",
    "Windows": r"/aws/service/ami-windows-latest/Windows_Server-20(19|22|25)"
    r"-English-Core-EKS_Optimized-1\.(?P<minor>\d+)/image_id",
}


@dataclass(frozen=True)
class MachineImage:
    system: str  # decides how the user data is read; "Custom" boots from whichever kind it is given
    arch: str
    drivers: tuple[str, ...]


class Images:
    def __init__(self, ec2: Any) -> None:
        self._ec2 = ec2
        self.by_id: dict[str, MachineImage] = {}
        self.parameters: dict[str, str] = {}

    def add(self, image_id: str, image: MachineImage, tags: dict[str, str] | None = None, **fields: object) -> str:
        if image_id not in self.by_id:
            self.by_id[image_id] = image
            self._ec2.amis[image_id] = Ami(
                self._ec2, image_id, architecture=image.arch, virtualization_type="hvm", **fields
            )
            self._ec2.amis[image_id].add_tags(tags or {})
        return image_id

    def get_parameters(self, request: Json) -> Json:
        values = {name: self.parameters.get(name) or self._public(name) for name in request["Names"]}
        return {
            "Parameters": [{"Name": name, "Type": "String", "Value": value} for name, value in values.items() if value],
            "InvalidParameters": [name for name, value in values.items() if not value],
        }

    def _public(self, name: str) -> str | None:
        for system, pattern in _PUBLIC.items():
            if (match := re.fullmatch(pattern, name)) and not (system == "AL2" and int(match["minor"]) > 32):
                driver = match.groupdict().get("driver") or ("neuron" if system == "Bottlerocket" else "")
                drivers = ("nvidia", "neuron") if driver == "gpu" else (driver,)
                image = MachineImage(system, match.groupdict().get("arch") or "x86_64", drivers)
                return self.add(image_id_for(name), image, name=name, owner_alias="amazon", owner_id="602401143452")
        return None


def image_id_for(text: str) -> str:
    return "ami-" + hashlib.sha256(text.encode()).hexdigest()[:17]
