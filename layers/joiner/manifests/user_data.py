"""A class's own user data: whether a node can boot with it, and what it changes about the node's size."""

import base64
import hashlib
import re
from typing import Any

from msgspec.structs import replace

from joiner.bootstrap import bottlerocket, mime, user_data
from joiner.bootstrap.node import UserDataError
from joiner.manifests import tree, yaml_reader
from joiner.manifests.findings import Findings, Place, Severity, closest
from joiner.manifests.schema.kubelet import FIELDS, Kubelet
from joiner.manifests.tree import Map
from joiner.manifests.validation import validate
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET, CUSTOM, NodeClass
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.node_template import NodeTemplate

_TOML_NAMES = {
    "kubeReserved": "kube-reserved",
    "systemReserved": "system-reserved",
    "evictionHard": "eviction-hard",
    "maxPods": "max-pods",
    "registerWithTaints": "node-taints",
}
_NODE_CONFIG_FIELDS = frozenset({"cluster", "containerd", "instance", "kubelet", "featureGates"})
_SIZING = ("kubeReserved", "systemReserved", "evictionHard", "podsPerCore")
_OVERRIDDEN = {
    "maxPods": "sets the most pods, which Joiner overrides as Karpenter does; set kubelet.maxPods",
    "maxPodsExpression": "sets the most pods, which Joiner overrides as Karpenter does; set kubelet.maxPods",
    "registerWithTaints": "sets taints, which the pool's replace; move them to the pool's taints or startupTaints",
}
_FLAGS = (
    "--register-with-taints",
    "--max-pods",
    "--pods-per-core",
    "--kube-reserved",
    "--system-reserved",
    "--eviction-hard",
)


def absorb(node_class: NodeClass, own: str, place: Place, findings: Findings) -> NodeClass:
    """The class, with the reservations that its user data makes, so that plans allow for them."""
    if node_class.family == CUSTOM and UNREGISTERED.key not in own:
        findings.warning(
            place, f"with Custom, register the taint {UNREGISTERED} here, or pods may land before the pool's taints"
        )
    if (size := len(own.encode())) > user_data.MAX_BYTES:
        findings.error(
            place,
            f"is {size:,} bytes, and EC2 takes {user_data.MAX_BYTES:,} (16 KB); "
            "shorten it, or have it download the rest",
        )
        return node_class
    try:
        written = _kubelet_settings(node_class.family, own, place, findings)
    except UserDataError as error:
        findings.error(place, str(error))
        return node_class
    for name in written.keys() & _OVERRIDDEN.keys():
        findings.warning(place, _OVERRIDDEN[name])
    settings = validate(
        Kubelet, tree.located({name: written[name] for name in _SIZING if name in written}, place), findings
    )
    if settings is None:
        return node_class
    kubelet = node_class.kubelet
    return replace(
        node_class,
        kubelet=replace(
            kubelet,
            kube_reserved=_under(settings.kube_reserved, kubelet.kube_reserved),
            system_reserved=_under(settings.system_reserved, kubelet.system_reserved),
            eviction_hard=_under(settings.eviction_hard, kubelet.eviction_hard),
            pods_per_core=kubelet.pods_per_core or settings.pods_per_core,
        ),
    )


def check_size(node_template: NodeTemplate, own: str, place: Place, findings: Findings) -> None:
    """Against a stand-in for the cluster, with a certificate as long as EKS's and no easier to compress."""
    certificate = base64.b64encode(hashlib.shake_256(b"").digest(1200)).decode()
    endpoint = f"https://{'0123456789ABCDEF' * 2}.gr7.ap-southeast-2.eks.amazonaws.com"
    plane = ControlPlane(node_template.cluster.name, endpoint, certificate, "10.100.0.0/16", "")
    try:
        if len(own.encode()) <= user_data.MAX_BYTES:
            user_data.render(node_template, {}, replace(node_template.node_class.kubelet, max_pods=110), plane, own)
    except UserDataError as error:
        findings.error(place, str(error))


def _under(own: dict[Any, str], from_class: dict[str, str]) -> dict[str, str]:
    return own | from_class


def _kubelet_settings(family: str, own: str, place: Place, findings: Findings) -> dict[str, Any]:
    if family == BOTTLEROCKET:
        settings = bottlerocket.table(bottlerocket.parse(own), "settings", "kubernetes")
        return {name: settings[written] for name, written in _TOML_NAMES.items() if written in settings}
    if family not in (AL2, AL2023):
        return {}
    if re.match(r"(\s*#.*\n)*\s*\[settings[.\]]", own):
        raise UserDataError(
            f"this is Bottlerocket's TOML, which {family} does not read; change the family, or the user data"
        )
    merged: dict[str, Any] = {}
    for part in mime.split(own):
        if part.kind == mime.NODE_CONFIG and family == AL2:
            raise UserDataError("AL2 does not read a NodeConfig; write a shell script, or use AL2023")
        if part.kind == mime.NODE_CONFIG:
            for name, value in _node_config(part.content).items():
                merged[name] = (
                    merged[name] | value if isinstance(value, dict) and isinstance(merged.get(name), dict) else value
                )
        elif "/etc/eks/bootstrap.sh" in part.content and family == AL2023:
            findings.warning(place, "mentions /etc/eks/bootstrap.sh, which AL2023 does not have; use a NodeConfig")
    return merged


def _node_config(text: str) -> dict[str, Any]:
    faults = Findings()
    documents = [document for _, document in yaml_reader.parse("", text, faults)]
    if fault := next((each for each in faults if each.severity is Severity.ERROR), None):
        raise UserDataError(f"its NodeConfig is not valid YAML at its line {fault.place.line}; correct it")
    if len(documents) != 1 or not isinstance(documents[0], Map) or documents[0].get("kind") != "NodeConfig":
        raise UserDataError(f"a part of type {mime.NODE_CONFIG} must be one document of kind NodeConfig; correct it")
    kubelet = documents[0].at("spec", "kubelet")
    for section, known in ((documents[0].at("spec"), _NODE_CONFIG_FIELDS), (kubelet.at("config"), FIELDS)):
        for name in section.keys() - known:
            if meant := closest(name, known, 0.85):
                raise UserDataError(f"its NodeConfig has the unknown field {name}; did you mean {meant}?")
    # A flag would win over Joiner's settings, and the node would not be the one that was planned.
    if flag := next((flag for flag in _FLAGS if any(flag in str(each) for each in kubelet.seq("flags"))), None):
        raise UserDataError(
            f"the kubelet flag {flag} would override the plan; set it in the pool or under spec.kubelet"
        )
    return dict(tree.plain(kubelet.at("config"))) | {
        name: kubelet[name] for name in ("maxPodsExpression",) if name in kubelet
    }
