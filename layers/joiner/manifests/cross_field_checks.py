"""Checks that compare several fields of a pool or node class.

They read the tree and not the validated model, so they still run when some other field is invalid.
"""

import re
from typing import NamedTuple

from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.schema.kubelet import VALIDATED_FIELDS
from joiner.manifests.schema.kubelet_passed_through import PASSED_THROUGH_FIELDS
from joiner.manifests.tree import Map
from joiner.model.config.node_class import AL2023, BOTTLEROCKET, CUSTOM, STACK_ROLE

_STANDARD_LIMITS = ("cpu", "memory", "pods", "nodes", "ephemeral-storage", "hourlyCost")
_TOO_FEW_BYTES = re.compile(r"[1-9][0-9]{0,7}")  # a number without a unit, below 100 MB
# The kubelet's image garbage collection thresholds, and its defaults for them.
_GC_HIGH_FIELD = "imageGCHighThresholdPercent"
_GC_LOW_FIELD = "imageGCLowThresholdPercent"
_DEFAULT_GC_HIGH = 85
_DEFAULT_GC_LOW = 80


class _Interface(NamedTuple):
    """An item of networkInterfaces, with its fields as they were written."""

    card: str
    device: str
    type: str


_PRIMARY_INTERFACE = _Interface(card="0", device="0", type="interface")


def check_pool(document: Map, findings: Findings) -> None:
    """Checks a v1 NodePool's limits, and that no two of its taints and startup taints share a key and effect."""
    check_limits(document.at("spec", "limits"), findings)
    template_spec = document.at("spec", "template", "spec")
    first_by_key_and_effect: dict[tuple[str, str], Map] = {}
    for taint in (*template_spec.seq("taints").maps(), *template_spec.seq("startupTaints").maps()):
        first = first_by_key_and_effect.setdefault((taint.text("key"), taint.text("effect")), taint)
        if first is not taint and taint.text("key"):
            message = f"has the same key and effect as the taint on line {first.place.line}; keep one"
            findings.error(taint.place, message)


def check_limits(limits: Map, findings: Findings) -> None:
    """Checks a map of resource quantities for a resource that no node has, and for memory or disk without a unit."""
    for name in limits:
        is_resource = name in _STANDARD_LIMITS or "/" in name or name.startswith("hugepages-")
        quantity = limits.text(name)
        if not is_resource:
            hint = did_you_mean(name, _STANDARD_LIMITS)
            fix = hint or f"; use {', '.join(_STANDARD_LIMITS)} or a name such as nvidia.com/gpu"
            findings.error(limits.place_of(name), f"no node has this resource{fix}")
        elif name in ("memory", "ephemeral-storage") and _TOO_FEW_BYTES.fullmatch(quantity):
            message = f"this is in bytes, so no node would fit; add a unit, as in {quantity}Gi"
            findings.error(limits.place_of(name), message)


def check_class(document: Map, findings: Findings) -> None:
    """Checks that the fields of a v1 EC2NodeClass agree with each other and with its AMI family."""
    spec = document.at("spec")
    if not spec:
        return
    _check_role(spec, findings)
    family = _check_ami_family(spec, findings)
    check_kubelet(spec.at("kubelet"), family, findings)
    _check_block_devices(spec, findings)
    _check_interfaces(spec, findings)
    if spec.get("connectionTracking") == {}:
        findings.warning(spec.place_of("connectionTracking"), "sets no timeout, which Karpenter refuses; remove it")
    for term in spec.seq("capacityReservationSelectorTerms").maps():
        if not any(term.get(field) for field in ("id", "tags", "instanceMatchCriteria")):
            findings.warning(term.place, "this term selects nothing; set id, tags or instanceMatchCriteria")
    if family.startswith("windows"):
        if spec.get("instanceStorePolicy"):
            message = "Windows cannot put pods on instance store disks; remove it"
            findings.error(spec.place_of("instanceStorePolicy"), message)
        family_field = "amiFamily" if "amiFamily" in spec else "amiSelectorTerms"
        findings.note(spec.place_of(family_field), "Windows support is experimental")


def check_kubelet(kubelet: Map, family: str, findings: Findings) -> None:
    """Checks a kubelet block. `family` is the AMI family in lower case, or empty if it is not known."""
    may_be_al2023 = family in ("", AL2023.lower())
    for key in kubelet.keys() - VALIDATED_FIELDS:
        if key not in PASSED_THROUGH_FIELDS:
            fix = did_you_mean(key, VALIDATED_FIELDS | PASSED_THROUGH_FIELDS) or "; remove it"
            findings.error(kubelet.place_of(key), f"unknown field, or one that Joiner cannot plan for{fix}")
        elif not may_be_al2023:
            findings.error(kubelet.place_of(key), "only AL2023 takes this field; remove it, or set it in userData")
    _check_soft_eviction(kubelet, findings)
    _check_image_gc(kubelet, findings)
    if family == BOTTLEROCKET.lower() and "podsPerCore" in kubelet:
        findings.warning(kubelet.place_of("podsPerCore"), "has no effect on Bottlerocket; use maxPods")
    for thresholds in (
        (kubelet.at("evictionHard"), kubelet.at("evictionSoft")) if family == BOTTLEROCKET.lower() else ()
    ):
        for signal in thresholds:
            if re.fullmatch(r"100(?:\.0+)?%", thresholds.text(signal)):
                findings.error(thresholds.place_of(signal), "Bottlerocket takes only less than 100%; write 0% for none")
    is_custom = family == CUSTOM.lower()
    if not (may_be_al2023 or is_custom) and len(kubelet.seq("clusterDNS")) > 1:
        message = "only AL2023 takes several addresses, so the first is used; keep one"
        findings.warning(kubelet.place_of("clusterDNS"), message)
    if is_custom and kubelet:
        findings.note(kubelet.place, "with Custom this only sizes the plan; userData must apply the same settings")


def _check_soft_eviction(kubelet: Map, findings: Findings) -> None:
    """Checks that each soft eviction signal has both a threshold and a grace period."""
    thresholds = kubelet.at("evictionSoft")
    grace_periods = kubelet.at("evictionSoftGracePeriod")
    for signal in thresholds.keys() - grace_periods.keys():
        findings.error(thresholds.place_of(signal), f"has no grace period; add {signal} under evictionSoftGracePeriod")
    for signal in grace_periods.keys() - thresholds.keys():
        findings.error(grace_periods.place_of(signal), f"has no threshold; add {signal} under evictionSoft")


def _check_image_gc(kubelet: Map, findings: Findings) -> None:
    high = kubelet.get(_GC_HIGH_FIELD, _DEFAULT_GC_HIGH)
    low = kubelet.get(_GC_LOW_FIELD, _DEFAULT_GC_LOW)
    if isinstance(high, int) and isinstance(low, int) and high <= low:
        place = kubelet.place_of(_GC_HIGH_FIELD if _GC_HIGH_FIELD in kubelet else _GC_LOW_FIELD)
        findings.error(place, f"the high threshold ({high}) must exceed the low one ({low}); set both")


def _check_role(spec: Map, findings: Findings) -> None:
    """Checks that exactly one of role and instanceProfile is set."""
    if "role" in spec and "instanceProfile" in spec:
        findings.error(spec.place_of("instanceProfile"), "cannot be used together with role; keep one")
    elif "role" not in spec and "instanceProfile" not in spec:
        message = f"set role or instanceProfile; `role: {STACK_ROLE}` is the role that the stack makes"
        findings.error(spec.place_of("role"), message)


def _check_ami_family(spec: Map, findings: Findings) -> str:
    """Checks amiFamily against amiSelectorTerms. Returns the family in lower case, or "" if neither gives one."""
    terms = spec.seq("amiSelectorTerms").maps()
    family = spec.text("amiFamily").lower()
    alias_term = next((term for term in terms if term.text("alias")), None)
    if alias_term is None:
        if terms and not family:
            message = "is required without an alias; say how the image boots, as in AL2023"
            findings.error(spec.place_of("amiFamily"), message)
        return family
    alias_family = alias_term.text("alias").partition("@")[0]
    if len(terms) > 1:
        findings.error(alias_term.place_of("alias"), "an alias must be the only term; remove the others")
    if family not in ("", alias_family, CUSTOM.lower()):
        findings.error(spec.place_of("amiFamily"), f"does not match the alias, which is {alias_family}; remove it")
    return family or alias_family


def _check_block_devices(spec: Map, findings: Findings) -> None:
    """Checks that there is at most one root volume, and that no device name is used twice."""
    devices = spec.seq("blockDeviceMappings").maps()
    root_volumes = [device for device in devices if device.get("rootVolume") is True]
    for extra in root_volumes[1:]:
        findings.error(extra.place_of("rootVolume"), "only one volume can be the root volume; remove this")
    used_names = set()
    for device in devices:
        name = device.text("deviceName")
        if name and name in used_names:
            findings.error(device.place_of("deviceName"), "is used twice; give each volume its own device")
        used_names.add(name)


def _check_interfaces(spec: Map, findings: Findings) -> None:
    """Checks that networkInterfaces is a layout that EC2 accepts."""
    place = spec.place_of("networkInterfaces")
    interfaces = [
        _Interface(item.text("networkCardIndex"), item.text("deviceIndex"), item.text("interfaceType"))
        for item in spec.seq("networkInterfaces").maps()
    ]
    efa_cards = [interface.card for interface in interfaces if interface.type == "efa-only"]
    if interfaces and _PRIMARY_INTERFACE not in interfaces:
        findings.error(place, "needs a primary: add {networkCardIndex: 0, deviceIndex: 0, interfaceType: interface}")
    if len({(interface.card, interface.device) for interface in interfaces}) < len(interfaces):
        findings.error(place, "two interfaces have the same card and device index; change one")
    if len(set(efa_cards)) < len(efa_cards):
        findings.error(place, "a network card takes one EFA; move the second to another card")
    ip_interface_count = len(interfaces) - len(efa_cards)
    if spec.get("associatePublicIPAddress") is True and ip_interface_count > 1:
        findings.error(spec.place_of("associatePublicIPAddress"), "EC2 refuses this with several interfaces; remove it")
