"""Checks that a node can boot with a node class's userData, and reads what the userData changes about allocatable."""

import base64
import hashlib
import re
from typing import Any

from msgspec.structs import replace

from joiner.bootstrap import bottlerocket, mime
from joiner.bootstrap.node import UserDataError
from joiner.bootstrap.user_data import MAX_BYTES, render
from joiner.manifests import tree, yaml_reader
from joiner.manifests.findings import Findings, Place, Severity, closest_match
from joiner.manifests.schema.kubelet import Kubelet
from joiner.manifests.schema.kubelet_passed_through import NODE_CONFIG_KUBELET_FIELDS
from joiner.manifests.tree import Map
from joiner.manifests.validation import validate
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET, CUSTOM, NodeClass
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.node_template import NodeTemplate

# Bottlerocket's names, under [settings.kubernetes], for the kubelet fields that matter here.
_BOTTLEROCKET_NAMES = {
    "kubeReserved": "kube-reserved",
    "systemReserved": "system-reserved",
    "evictionHard": "eviction-hard",
    "maxPods": "max-pods",
    "registerWithTaints": "node-taints",
}
# A [settings] table, after any comments, which marks user data as Bottlerocket's TOML.
_BOTTLEROCKET_START = re.compile(r"(\s*#.*\n)*\s*\[settings[.\]]")
_NODE_CONFIG_SPEC_FIELDS = frozenset({"cluster", "containerd", "instance", "kubelet", "featureGates"})
_ALLOCATABLE_FIELDS = ("kubeReserved", "systemReserved", "evictionHard", "podsPerCore")
# The kubelet fields that Joiner's own settings override, each with its warning.
_OVERRIDDEN_FIELDS = {
    "maxPods": "sets the most pods, which Joiner overrides as Karpenter does; set kubelet.maxPods",
    "maxPodsExpression": "sets the most pods, which Joiner overrides as Karpenter does; set kubelet.maxPods",
    "registerWithTaints": "sets taints, which the pool's replace; move them to the pool's taints or startupTaints",
}
# These kubelet flags would win over Joiner's settings, so the node would differ from the plan.
_FORBIDDEN_FLAGS = (
    "--register-with-taints",
    "--max-pods",
    "--pods-per-core",
    "--kube-reserved",
    "--system-reserved",
    "--eviction-hard",
)


def apply_to_class(node_class: NodeClass, user_data: str, place: Place, findings: Findings) -> NodeClass:
    """Returns the class with the kubelet reservations that its user data makes, so that plans allow for them.

    Where the class's kubelet block and the user data set the same value, the kubelet block wins. Problems with the
    user data are reported at `place`.
    """
    if node_class.family == CUSTOM and UNREGISTERED.key not in user_data:
        message = f"with Custom, register the taint {UNREGISTERED} here, or pods may land before the pool's taints"
        findings.warning(place, message)
    size = len(user_data.encode())
    if size > MAX_BYTES:
        message = f"is {size:,} bytes, and EC2 takes {MAX_BYTES:,} (16 KB); shorten it, or have it download the rest"
        findings.error(place, message)
        return node_class
    try:
        settings = _kubelet_settings(node_class.family, user_data, place, findings)
    except UserDataError as error:
        findings.error(place, str(error))
        return node_class
    for name in settings.keys() & _OVERRIDDEN_FIELDS.keys():
        findings.warning(place, _OVERRIDDEN_FIELDS[name])
    allocatable_settings = {name: settings[name] for name in _ALLOCATABLE_FIELDS if name in settings}
    from_user_data = validate(Kubelet, tree.located(allocatable_settings, place), findings)
    if from_user_data is None:
        return node_class
    from_class = node_class.kubelet
    kubelet = replace(
        from_class,
        kube_reserved=from_user_data.kube_reserved | from_class.kube_reserved,
        system_reserved=from_user_data.system_reserved | from_class.system_reserved,
        eviction_hard=from_user_data.eviction_hard | from_class.eviction_hard,
        pods_per_core=from_class.pods_per_core or from_user_data.pods_per_core,
    )
    return replace(node_class, kubelet=kubelet)


def check_rendering(node_template: NodeTemplate, user_data: str, place: Place, findings: Findings) -> None:
    """Checks that the class's user data can be merged with Joiner's own, and that the result fits EC2's limit."""
    if len(user_data.encode()) > MAX_BYTES:
        return  # `apply_to_class` has reported this
    # A stand-in for the control plane, with a certificate as long as EKS's and no easier to compress.
    certificate = base64.b64encode(hashlib.shake_256(b"").digest(1200)).decode()
    endpoint = f"https://{'0123456789ABCDEF' * 2}.gr7.ap-southeast-2.eks.amazonaws.com"
    control_plane = ControlPlane(node_template.cluster.name, endpoint, certificate, "10.100.0.0/16", "")
    kubelet = replace(node_template.node_class.kubelet, max_pods=110)
    try:
        render(node_template, {}, kubelet, control_plane, user_data)
    except UserDataError as error:
        findings.error(place, str(error))


def _kubelet_settings(family: str, user_data: str, place: Place, findings: Findings) -> dict[str, Any]:
    """Returns the kubelet settings in the user data, under KubeletConfiguration's names.

    Raises UserDataError if the AMI family cannot read the user data.
    """
    if family == BOTTLEROCKET:
        table = bottlerocket.table(bottlerocket.parse(user_data), "settings", "kubernetes")
        return {name: table[toml_name] for name, toml_name in _BOTTLEROCKET_NAMES.items() if toml_name in table}
    if family not in (AL2, AL2023):
        return {}
    if _BOTTLEROCKET_START.match(user_data):
        raise UserDataError(
            f"this is Bottlerocket's TOML, which {family} does not read; change the family, or the user data"
        )
    settings: dict[str, Any] = {}
    for part in mime.split(user_data):
        if part.kind == mime.NODE_CONFIG:
            if family == AL2:
                raise UserDataError("AL2 does not read a NodeConfig; write a shell script, or use AL2023")
            _merge_settings(settings, _node_config_settings(part.content))
        elif family == AL2023 and "/etc/eks/bootstrap.sh" in part.content:
            findings.warning(place, "mentions /etc/eks/bootstrap.sh, which AL2023 does not have; use a NodeConfig")
    return settings


def _merge_settings(settings: dict[str, Any], later: dict[str, Any]) -> None:
    """Adds a later NodeConfig's settings. Two maps are merged key by key, and any other value is replaced."""
    for name, value in later.items():
        earlier = settings.get(name)
        if isinstance(earlier, dict) and isinstance(value, dict):
            settings[name] = earlier | value
        else:
            settings[name] = value


def _node_config_settings(text: str) -> dict[str, Any]:
    """Returns the kubelet settings in an AL2023 NodeConfig, or raises UserDataError."""
    spec = _parse_node_config(text).at("spec")
    kubelet = spec.at("kubelet")
    _refuse_misspelt_fields(spec, _NODE_CONFIG_SPEC_FIELDS)
    _refuse_misspelt_fields(kubelet.at("config"), NODE_CONFIG_KUBELET_FIELDS)
    for flag in _FORBIDDEN_FLAGS:
        if any(flag in str(written) for written in kubelet.seq("flags")):
            raise UserDataError(
                f"the kubelet flag {flag} would override the plan; set it in the pool or under spec.kubelet"
            )
    settings: dict[str, Any] = tree.plain(kubelet.at("config"))
    if "maxPodsExpression" in kubelet:
        settings["maxPodsExpression"] = kubelet["maxPodsExpression"]
    return settings


def _parse_node_config(text: str) -> Map:
    """Returns the NodeConfig document in a MIME part, or raises UserDataError."""
    findings = Findings()
    documents = [document for _, document in yaml_reader.parse("", text, findings)]
    for finding in findings:
        if finding.severity is Severity.ERROR:
            raise UserDataError(f"its NodeConfig is not valid YAML at its line {finding.place.line}; correct it")
    document = documents[0] if len(documents) == 1 else None
    if not isinstance(document, Map) or document.get("kind") != "NodeConfig":
        raise UserDataError(f"a part of type {mime.NODE_CONFIG} must be one document of kind NodeConfig; correct it")
    return document


def _refuse_misspelt_fields(section: Map, valid_fields: frozenset[str]) -> None:
    """Raises UserDataError for an unknown field that is close to a valid one. Any other may be newer than Joiner."""
    for name in section.keys() - valid_fields:
        if meant := closest_match(name, valid_fields, cutoff=0.85):
            raise UserDataError(f"its NodeConfig has the unknown field {name}; did you mean {meant}?")
