"""The checks of `joiner doctor` that compare Joiner's settings with the cluster's CNI and with Karpenter's settings."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from joiner.kube import addons
from joiner.kube.karpenter import Object
from joiner.model import allocatable
from joiner.model.config.cluster import Cluster, Config
from joiner.model.k8s.requirements import satisfied
from joiner_cli.account_checks import FAILED, WARNING, Finding
from joiner_local import bundled_types


def check_settings(config: Config, objects: Sequence[Object], is_ipv6: bool) -> Iterator[Finding]:
    """Yields a finding for each setting that disagrees with the add-ons among `objects`."""
    cluster = replace(config.cluster, ipv6=is_ipv6)
    classes = [node_class for node_class in config.classes.values() if not node_class.is_windows]
    # The network settings only decide maxPods. Live node classes are not known here.
    sets_own_max_pods = not cluster.live_pools and all(node_class.kubelet.max_pods for node_class in classes)
    for setting in addons.disagreements(cluster, objects):
        is_harmless = sets_own_max_pods and setting.field in addons.NETWORK_FIELDS
        yield Finding(WARNING if is_harmless else FAILED, setting.cause, f"set {setting} in the Cluster, and deploy")
        cluster = addons.with_setting(cluster, setting)
    if not sets_own_max_pods and (cap := addons.interface_cap(objects)):
        yield Finding(WARNING if cluster.live_pools else FAILED, cap, addons.INTERFACE_CAP_FIX)
    if addons.has_known_cni(objects):
        yield from _check_max_pods(config, cluster)
    else:
        finding = "neither aws-node nor another known CNI was found, so the network settings are not checked"
        yield Finding(WARNING, finding, "set podNetwork, prefixDelegation and reservedENIs to suit your CNI")


def _check_max_pods(config: Config, cluster: Cluster) -> Iterator[Finding]:
    """Warns of each pool whose maxPods is more than one of its instance types has addresses for."""
    for pool in config.pools:
        node_class = config.classes[pool.node_class]
        max_pods = node_class.kubelet.max_pods
        if not max_pods or node_class.is_windows or cluster.has_overlay_network:
            continue
        for name, instance_type in sorted(bundled_types.types().items()):
            type_labels = instance_type.labels()
            is_allowed = satisfied((each for each in pool.requirements if each.key in type_labels), type_labels)
            addressable = allocatable.addressable_pods(node_class, instance_type, cluster)
            if is_allowed and addressable < allocatable.max_pods(node_class, instance_type, cluster):
                finding = f"pool {pool.name} has a maxPods of {max_pods}, and a {name} has addresses for {addressable}"
                yield Finding(WARNING, finding, "remove maxPods, or allow only larger types")
                break
