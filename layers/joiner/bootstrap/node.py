"""What every family's user data has to say."""

from dataclasses import dataclass

from joiner.model.classes import Kubelet
from joiner.model.cluster import ControlPlane
from joiner.model.taints import Taint


class UserDataError(Exception):
    """The message never quotes the user's own user data."""


@dataclass(frozen=True)
class NodeSetup:
    control_plane: ControlPlane
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    kubelet: Kubelet
    instance_store_raid: bool
    own: str  # the class's userData

    @property
    def label_flag(self) -> str:
        return "--node-labels=" + ",".join(f"{key}={value}" for key, value in sorted(self.labels.items()))
