"""What every family's user data has to say."""

import ipaddress
from dataclasses import dataclass

from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import Kubelet
from joiner.model.k8s.taints import Taint

_DNS_OFFSET = 10  # CoreDNS has the tenth address of the service range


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
    def dns_address(self) -> str:
        default = ipaddress.ip_network(self.control_plane.service_cidr, strict=False)[_DNS_OFFSET]
        return self.kubelet.cluster_dns[0] if self.kubelet.cluster_dns else str(default)

    @property
    def label_flag(self) -> str:
        return f"--node-labels={_pairs(self.labels, '=')}"

    def kubelet_flags(self) -> str:
        """For the families that take flags. Validation has left no space or quote in any value."""
        kubelet = self.kubelet
        values = {
            "register-with-taints": ",".join(map(str, self.taints)),
            "max-pods": kubelet.max_pods,
            "pods-per-core": kubelet.pods_per_core,
            "system-reserved": _pairs(kubelet.system_reserved, "="),
            "kube-reserved": _pairs(kubelet.kube_reserved, "="),
            "eviction-hard": _pairs(kubelet.eviction_hard, "<"),
            "eviction-soft": _pairs(kubelet.eviction_soft, "<"),
            "eviction-soft-grace-period": _pairs(kubelet.eviction_soft_grace_period, "="),
            "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
            "image-gc-high-threshold": kubelet.image_gc_high,
            "image-gc-low-threshold": kubelet.image_gc_low,
            "cpu-cfs-quota": None if kubelet.cpu_cfs_quota is None else str(kubelet.cpu_cfs_quota).lower(),
        }
        return " ".join(
            [self.label_flag, *(f"--{name}={value}" for name, value in values.items() if value not in (None, ""))]
        )


def _pairs(values: dict[str, str], sign: str) -> str:
    return ",".join(f"{key}{sign}{value}" for key, value in sorted(values.items()))
