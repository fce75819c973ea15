"""The Cluster's settings that follow from a cluster's own add-ons: its CNI, and Karpenter's controller.

Everything here works on objects as plain JSON, so that files and a live cluster are judged alike.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from joiner.kube.karpenter import Object, value_at
from joiner.model.config.cluster import Cluster

# The names of the DaemonSets of CNIs that give pods addresses of their own, unless the VPC CNI runs too.
_OTHER_CNIS = ("cilium", "calico-node", "kube-flannel-ds", "weave-net", "antrea-agent", "canal")
# Karpenter's environment variables that have a counterpart: its name, the valid values, and how to read one.
_KARPENTER_VARIABLES: dict[str, tuple[str, str, Callable[[str], Any]]] = {
    "RESERVED_ENIS": ("reservedENIs", r"[0-9]|1[0-5]", int),
    "PREFERENCE_POLICY": ("preferencePolicy", r"Respect|Ignore", str),
    "MIN_VALUES_POLICY": ("minValuesPolicy", r"Strict|BestEffort", str),
    "VM_MEMORY_OVERHEAD_PERCENT": ("vmMemoryOverheadPercent", r"0|0?\.[0-9]{1,9}", float),
}
# Each field's attribute in the model, and for an attribute that is a flag, the value that turns it on.
_ATTRIBUTES = {
    "podNetwork": ("has_overlay_network", "overlay"),
    "prefixDelegation": ("prefix_delegation", None),
    "reservedENIs": ("reserved_enis", None),
    "preferencePolicy": ("ignores_preferences", "Ignore"),
    "minValuesPolicy": ("relaxes_min_values", "BestEffort"),
    "vmMemoryOverheadPercent": ("vm_memory_overhead", None),
}
NETWORK_FIELDS = ("podNetwork", "prefixDelegation", "reservedENIs")
INTERFACE_CAP_FIX = "set kubelet.maxPods in every node class, or remove MAX_ENI"


class Setting(NamedTuple):
    """The value that one field of the Cluster's spec should have, and what in the cluster says so."""

    field: str
    value: Any
    cause: str
    source: Object  # the DaemonSet or Deployment

    def __str__(self) -> str:
        return f"{self.field}: {str(self.value).lower() if isinstance(self.value, bool) else self.value}"


def with_setting(cluster: Cluster, setting: Setting) -> Cluster:
    """Returns the Cluster as it would be if its document had the setting."""
    attribute, true_for = _ATTRIBUTES[setting.field]
    return replace(cluster, **{attribute: setting.value if true_for is None else setting.value == true_for})


def disagreements(cluster: Cluster, objects: Sequence[Object]) -> list[Setting]:
    """Returns the settings that these DaemonSets, Deployments and ConfigMaps call for, and the Cluster lacks."""
    wanted = {setting.field: setting for setting in _karpenter_settings(objects)}
    for setting in _cni_settings(objects):
        earlier = wanted.get(setting.field)
        if earlier is None or setting.value > earlier.value:  # Karpenter may reserve more than the CNI shows need of
            wanted[setting.field] = setting
    if cluster.ipv6:  # which always has prefixes
        wanted.pop("prefixDelegation", None)
    return [setting for setting in wanted.values() if with_setting(cluster, setting) != cluster]


def interface_cap(objects: Sequence[Object]) -> str | None:
    """Returns a message if aws-node's MAX_ENI caps a node's network interfaces, for which Joiner has no setting."""
    aws_node = _running_aws_node(objects)
    cap = _environment(aws_node, objects).get("MAX_ENI", "") if aws_node else ""
    if not re.fullmatch(r"[1-9][0-9]*", cap):
        return None
    return f"aws-node has MAX_ENI={cap}, which Joiner's maxPods does not follow"


def has_known_cni(objects: Sequence[Object]) -> bool:
    return any(_cni_settings(objects))


def config_maps_of(workloads: Sequence[Object]) -> list[tuple[str, str]]:
    """Returns the namespace and name of each ConfigMap that `disagreements` reads for these live workloads."""
    return sorted({(each["metadata"]["namespace"], name) for each in workloads for name in config_map_names([each])})


def config_map_names(workloads: Sequence[Object]) -> set[str]:
    """Returns the names of the ConfigMaps that `disagreements` reads for these workloads."""
    found = set()
    for workload in workloads:
        name = value_at(workload, "metadata", "name")
        if name == "cilium":
            found.add("cilium-config")
        for container in _containers(workload) if name == "aws-node" or is_karpenter(workload) else ():
            references = [source.get("configMapRef") for source in _mappings(container.get("envFrom"))]
            references += [value_at(each, "valueFrom", "configMapKeyRef") for each in _mappings(container.get("env"))]
            found |= {str(value_at(reference, "name")) for reference in references if reference}
    return found


def is_karpenter(deployment: Object) -> bool:
    """Whether the Deployment is Karpenter's controller, by its name, its pods' label or an image."""
    images = [str(container.get("image")).partition("@")[0] for container in _containers(deployment)]
    return (
        value_at(deployment, "metadata", "name") == "karpenter"
        or value_at(deployment, "spec", "template", "metadata", "labels", "app.kubernetes.io/name") == "karpenter"
        or any("karpenter/controller" in image for image in images)
    )


def _cni_settings(objects: Sequence[Object]) -> Iterator[Setting]:
    """Yields the network settings, or nothing if no known CNI is among the objects."""
    if aws_node := _running_aws_node(objects):
        yield from _vpc_cni_settings(aws_node, _environment(aws_node, objects))
    elif other := _other_cni(objects):
        name = other["metadata"]["name"]
        cilium = value_at(_named(objects, "ConfigMap", "cilium-config"), "data") or {}
        if name == "cilium" and value_at(cilium, "ipam") == "eni":
            yield from _cilium_eni_settings(other, cilium)
        elif value_at(cilium, "cni-chaining-mode") != "aws-cni":
            yield Setting("podNetwork", "overlay", f"{name} runs in place of aws-node", other)


def _other_cni(objects: Sequence[Object]) -> Object | None:
    return next(filter(None, (_named(objects, "DaemonSet", name) for name in _OTHER_CNIS)), None)


def _running_aws_node(objects: Sequence[Object]) -> Object | None:
    aws_node, other = _named(objects, "DaemonSet", "aws-node"), _other_cni(objects)
    return None if aws_node and other and _is_switched_off(aws_node, other) else aws_node


def _is_switched_off(aws_node: Object, other_cni: Object) -> bool:
    """Whether aws-node is kept off every node by a made-up node selector, as Cilium's and Calico's guides have it."""
    if value_at(other_cni, "status", "desiredNumberScheduled"):
        return not value_at(aws_node, "status", "desiredNumberScheduled")
    if value_at(aws_node, "status", "desiredNumberScheduled"):
        return False
    selector = value_at(aws_node, "spec", "template", "spec", "nodeSelector")
    return isinstance(selector, dict) and any("kubernetes.io/" not in key for key in selector)


def _vpc_cni_settings(aws_node: Object, environment: dict[str, str]) -> Iterator[Setting]:
    def is_on(name: str) -> bool:
        return environment.get(name, "").lower() in ("true", "t", "1")

    yield Setting("podNetwork", "vpc", "aws-node runs", aws_node)
    has_prefixes = is_on("ENABLE_PREFIX_DELEGATION")
    cause = f"aws-node {'has' if has_prefixes else 'does not have'} ENABLE_PREFIX_DELEGATION"
    yield Setting("prefixDelegation", has_prefixes, cause, aws_node)
    # Custom networking gives pods no address on the first interface. Security groups for pods take one as the trunk.
    reserving = [name for name in ("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "ENABLE_POD_ENI") if is_on(name)]
    cause = f"aws-node has {' and '.join(reserving) or 'neither custom networking nor security groups for pods'}"
    yield Setting("reservedENIs", len(reserving), cause, aws_node)


def _cilium_eni_settings(cilium: Object, config: Object) -> Iterator[Setting]:
    yield Setting("podNetwork", "vpc", "cilium-config has ipam: eni", cilium)
    has_prefixes = config.get("aws-enable-prefix-delegation") == "true"
    cause = f"cilium-config {'has' if has_prefixes else 'does not have'} aws-enable-prefix-delegation"
    yield Setting("prefixDelegation", has_prefixes, cause, cilium)


def _karpenter_settings(objects: Sequence[Object]) -> Iterator[Setting]:
    for deployment in objects:
        if deployment.get("kind") != "Deployment" or not is_karpenter(deployment):
            continue
        environment = _environment(deployment, objects) | _flags(deployment)
        for variable, (field, pattern, parse) in _KARPENTER_VARIABLES.items():
            text = environment.get(variable, "")
            if re.fullmatch(pattern, text):
                yield Setting(field, parse(text), f"Karpenter has {variable}={text}", deployment)


def _environment(workload: Object, objects: Sequence[Object]) -> dict[str, str]:
    """Returns the containers' environment variables, with those that come from a ConfigMap among `objects`."""

    def data_of(reference: Any) -> Object:
        data = value_at(_named(objects, "ConfigMap", value_at(reference, "name")), "data")
        return data if isinstance(data, dict) else {}

    environment: Object = {}
    for container in _containers(workload):
        for source in _mappings(container.get("envFrom")):
            environment |= data_of(source.get("configMapRef"))
        for variable in _mappings(container.get("env")):
            reference = value_at(variable, "valueFrom", "configMapKeyRef")
            from_config_map = data_of(reference).get(str(value_at(reference, "key")), "")
            environment[str(variable.get("name"))] = variable.get("value", from_config_map)
    return {name: str(value) for name, value in environment.items()}


def _flags(workload: Object) -> dict[str, str]:
    """Returns the containers' flags, each under the name of the environment variable that it overrides."""
    words = [
        word
        for container in _containers(workload)
        if isinstance(container.get("args"), list)
        for argument in container["args"]
        for word in str(argument).split("=", 1)
    ]
    pairs = itertools.pairwise(words)
    return {flag.lstrip("-").replace("-", "_").upper(): value for flag, value in pairs if flag.startswith("-")}


def _named(objects: Iterable[Object], kind: str, name: object) -> Object | None:
    return next(
        (item for item in objects if (item.get("kind"), value_at(item, "metadata", "name")) == (kind, name)), None
    )


def _containers(workload: Object) -> list[Object]:
    return _mappings(value_at(workload, "spec", "template", "spec", "containers"))


def _mappings(value: object) -> list[Object]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
