"""The settings that a node's user data must carry, whatever the AMI family."""

import ipaddress
from dataclasses import dataclass

from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import Kubelet
from joiner.model.k8s.taints import Taint

_DNS_OFFSET = 10  # CoreDNS has the tenth address of the service range


class UserDataError(Exception):
    """A node class's userData cannot be used. The message never quotes the userData, which may hold secrets."""


@dataclass(frozen=True)
class NodeSetup:
    """The input to each AMI family's `render`: the cluster to join, and how to configure the kubelet."""

    control_plane: ControlPlane
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    kubelet: Kubelet
    instance_store_raid: bool  # whether to put pods' storage on a RAID 0 array of the instance store's disks
    custom_user_data: str  # the node class's userData

    @property
    def dns_address(self) -> str:
        """The cluster DNS address: the first of the kubelet's clusterDNS, or else CoreDNS's usual address."""
        default = ipaddress.ip_network(self.control_plane.service_cidr, strict=False)[_DNS_OFFSET]
        return self.kubelet.cluster_dns[0] if self.kubelet.cluster_dns else str(default)

    @property
    def label_flag(self) -> str:
        """The kubelet's --node-labels flag."""
        return f"--node-labels={_pairs(self.labels, '=')}"

    def kubelet_flags(self) -> str:
        """Returns the labels, taints and kubelet settings as command-line flags, for AL2 and Windows.

        The values are not quoted, because validation allows no space or quote in them.
        """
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
        flags = [f"--{name}={value}" for name, value in values.items() if value not in (None, "")]
        return " ".join([self.label_flag, *flags])


def _pairs(values: dict[str, str], operator: str) -> str:
    """Returns a map in the form that the kubelet's flags take, such as "cpu=80m,memory=1Gi"."""
    return ",".join(f"{key}{operator}{value}" for key, value in sorted(values.items()))
