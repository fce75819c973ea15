"""Rules that span fields. They read the tree, so they still run where some other field is invalid."""

import re

from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.schema.kubelet import CHECKED, PASSED_THROUGH
from joiner.manifests.tree import Map
from joiner.model.config.node_class import AL2023, BOTTLEROCKET, CUSTOM, STACK_ROLE

_KNOWN_LIMITS = ("cpu", "memory", "pods", "nodes", "ephemeral-storage", "hourlyCost")


def check_pool(document: Map, findings: Findings) -> None:
    check_limits(document.at("spec", "limits"), findings)
    template, seen = document.at("spec", "template", "spec"), dict[tuple[str, str], Map]()
    for taint in (*template.seq("taints").maps(), *template.seq("startupTaints").maps()):
        first = seen.setdefault((taint.text("key"), taint.text("effect")), taint)
        if first is not taint and taint.text("key"):
            findings.error(
                taint.place, f"has the same key and effect as the taint on line {first.place.line}; keep one"
            )


def check_class(document: Map, findings: Findings) -> None:
    spec = document.at("spec")
    if not spec:
        return
    if "role" in spec and "instanceProfile" in spec:
        findings.error(spec.where("instanceProfile"), "cannot be used together with role; keep one")
    elif not {"role", "instanceProfile"} & spec.keys():
        findings.error(
            spec.where("role"), f"set role or instanceProfile; `role: {STACK_ROLE}` is the role that the stack makes"
        )
    family = _check_images(spec, findings)
    check_kubelet(spec.at("kubelet"), family, findings)
    _check_devices(spec, findings)
    _check_interfaces(spec, findings)
    for term in spec.seq("capacityReservationSelectorTerms").maps():
        if not any(term.get(name) for name in ("id", "tags", "instanceMatchCriteria")):
            findings.warning(term.place, "this term selects nothing; set id, tags or instanceMatchCriteria")
    if spec.get("instanceStorePolicy") and family.startswith("windows"):
        findings.error(spec.where("instanceStorePolicy"), "Windows cannot put pods on instance store disks; remove it")
    if family.startswith("windows"):
        findings.note(
            spec.where("amiFamily" if "amiFamily" in spec else "amiSelectorTerms"), "Windows support is experimental"
        )


def check_kubelet(kubelet: Map, family: str, findings: Findings) -> None:
    """`family` is in lower case, and empty where it is not known."""
    for key in kubelet.keys() - CHECKED:
        if key not in PASSED_THROUGH:
            fix = did_you_mean(key, CHECKED | PASSED_THROUGH) or "; remove it"
            findings.error(kubelet.where(key), f"unknown field, or one that Joiner cannot plan for{fix}")
        elif family not in ("", AL2023.lower()):
            findings.error(kubelet.where(key), "only AL2023 takes this field; remove it, or set it in userData")
    soft, periods = kubelet.at("evictionSoft"), kubelet.at("evictionSoftGracePeriod")
    for signal in soft.keys() - periods.keys():
        findings.error(soft.where(signal), f"has no grace period; add {signal} under evictionSoftGracePeriod")
    for signal in periods.keys() - soft.keys():
        findings.error(periods.where(signal), f"has no threshold; add {signal} under evictionSoft")
    high, low = kubelet.get("imageGCHighThresholdPercent", 85), kubelet.get("imageGCLowThresholdPercent", 80)
    if isinstance(high, int) and isinstance(low, int) and high <= low:
        key = (
            "imageGCHighThresholdPercent" if "imageGCHighThresholdPercent" in kubelet else "imageGCLowThresholdPercent"
        )
        findings.error(kubelet.where(key), f"the high threshold ({high}) must exceed the low one ({low}); set both")
    if family == BOTTLEROCKET.lower() and "podsPerCore" in kubelet:
        findings.warning(kubelet.where("podsPerCore"), "has no effect on Bottlerocket; use maxPods")
    if family not in ("", AL2023.lower(), CUSTOM.lower()) and len(kubelet.seq("clusterDNS")) > 1:
        findings.warning(
            kubelet.where("clusterDNS"), "only AL2023 takes several addresses, so the first is used; keep one"
        )
    if family == CUSTOM.lower() and kubelet:
        findings.note(kubelet.place, "with Custom this only sizes the plan; userData must apply the same settings")


def _check_images(spec: Map, findings: Findings) -> str:
    """Returns the family, in lower case."""
    terms, family = spec.seq("amiSelectorTerms").maps(), spec.text("amiFamily").lower()
    aliased = [term for term in terms if term.text("alias")]
    if not aliased:
        if terms and not family:
            findings.error(
                spec.where("amiFamily"), "is required without an alias; say how the image boots, as in AL2023"
            )
        return family
    implied = aliased[0].text("alias").partition("@")[0]
    if len(terms) > 1:
        findings.error(aliased[0].where("alias"), "an alias must be the only term; remove the others")
    if family not in ("", implied, CUSTOM.lower()):
        findings.error(spec.where("amiFamily"), f"does not match the alias, which is {implied}; remove it")
    return family or implied


def _check_devices(spec: Map, findings: Findings) -> None:
    devices = spec.seq("blockDeviceMappings").maps()
    for second in [device for device in devices if device.get("rootVolume") is True][1:]:
        findings.error(second.where("rootVolume"), "only one volume can be the root volume; remove this")
    names = [device.text("deviceName") for device in devices]
    for index, device in enumerate(devices):
        if names[index] and names[index] in names[:index]:
            findings.error(device.where("deviceName"), "is used twice; give each volume its own device")


def _check_interfaces(spec: Map, findings: Findings) -> None:
    interfaces, where = spec.seq("networkInterfaces").maps(), spec.where("networkInterfaces")
    layout = [
        (each.text("networkCardIndex"), each.text("deviceIndex"), each.text("interfaceType")) for each in interfaces
    ]
    efa_cards = [card for card, _, kind in layout if kind == "efa-only"]
    if layout and ("0", "0", "interface") not in layout:
        findings.error(where, "needs a primary: add {networkCardIndex: 0, deviceIndex: 0, interfaceType: interface}")
    if len({slot[:2] for slot in layout}) < len(layout):
        findings.error(where, "two interfaces have the same card and device index; change one")
    if len(set(efa_cards)) < len(efa_cards):
        findings.error(where, "a network card takes one EFA; move the second to another card")
    if spec.get("associatePublicIPAddress") is True and len(layout) - len(efa_cards) > 1:
        findings.error(spec.where("associatePublicIPAddress"), "EC2 refuses this with several interfaces; remove it")


def check_limits(limits: Map, findings: Findings) -> None:
    for name in limits:
        if name not in _KNOWN_LIMITS and "/" not in name and not name.startswith("hugepages-"):
            fix = (
                did_you_mean(name, _KNOWN_LIMITS)
                or f"; use {', '.join(_KNOWN_LIMITS)} or a name such as nvidia.com/gpu"
            )
            findings.error(limits.where(name), f"no node has this resource{fix}")
        elif name in ("memory", "ephemeral-storage") and re.fullmatch(r"[1-9][0-9]{0,7}", limits.text(name)):
            findings.error(
                limits.where(name), f"this is in bytes, so no node would fit; add a unit, as in {limits.text(name)}Gi"
            )
