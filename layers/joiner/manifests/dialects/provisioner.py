"""A v1alpha5 Provisioner as a v1 NodePool, with v1alpha5's own defaults written out."""

from joiner.manifests.dialects.common import refuse_unknown, require_mapping
from joiner.manifests.documents import CLASS_GROUP, name_of
from joiner.manifests.findings import Findings
from joiner.manifests.lowering import ADAPTIVE_ANNOTATION, PROVISIONER_ANNOTATION
from joiner.manifests.tree import Map
from joiner.model.k8s import labels

_FIELDS = (
    *("labels", "annotations", "requirements", "taints", "startupTaints", "provider", "providerRef"),
    *("kubeletConfiguration", "limits", "weight", "consolidation", "ttlSecondsAfterEmpty", "ttlSecondsUntilExpired"),
)
_DEFAULTS = {labels.OS: "linux", labels.ARCH: "amd64", labels.CAPACITY_TYPE: "on-demand"}
_CATEGORY, _GENERATION = labels.INSTANCE + "category", labels.INSTANCE + "generation"
_TYPE_KEYS = {labels.INSTANCE_TYPE, labels.INSTANCE + "family", _CATEGORY, _GENERATION}


def to_node_pool(document: Map, findings: Findings) -> Map | None:
    """Converts in place. Returns an AWSNodeTemplate made from the inline provider, if there is one."""
    old = require_mapping(document, "spec", findings)
    refuse_unknown(old, _FIELDS, findings)
    document.put("kind", "NodePool")
    document.put("spec", {})
    document.ensure("metadata", "annotations").put(PROVISIONER_ANNOTATION, name_of(document))
    spec = document.at("spec")
    for key in ("labels", "annotations"):
        if old.get(key) is not None:
            old.move(key, spec.ensure("template", "metadata"))
    template = spec.ensure("template", "spec")
    for key in ("requirements", "taints", "startupTaints"):
        old.move(key, template)
    old.move("kubeletConfiguration", template, "kubelet")
    old.move("weight", spec)
    limits = require_mapping(old, "limits", findings)
    if limits and "resources" not in limits and all(key in ("cpu", "memory") or "/" in key for key in limits):
        findings.warning(old.where("limits"), "a Provisioner's limits belong under limits.resources; move them")
        old.move("limits", spec)
    else:
        refuse_unknown(limits, ["resources"], findings)
        limits.move("resources", spec, "limits")
    template.put("expireAfter", _ttl(old, "ttlSecondsUntilExpired", findings) or "Never")
    spec.put("disruption", _disruption(old, findings))
    if spec.at("disruption").text("consolidateAfter") == "0s" and old.get("ttlSecondsAfterEmpty") is None:
        document.at("metadata", "annotations").put(ADAPTIVE_ANNOTATION, "true")
    return _node_class(document, old, template, findings)


def add_default_requirements(document: Map) -> None:
    """v1 fills in nothing, so without these a converted pool would open to spot and arm64."""
    template = document.at("spec", "template")
    template.at("spec").default("requirements", [])
    requirements = template.at("spec").seq("requirements")
    keys = [*(each.text("key") for each in requirements.maps()), *template.at("metadata", "labels")]
    constrained = {labels.SYNONYMS.get(key, key) for key in keys}
    for key, value in _DEFAULTS.items():
        if key not in constrained:
            requirements.add({"key": key, "operator": "In", "values": [value]})
    if not constrained & _TYPE_KEYS:
        requirements.add({"key": _CATEGORY, "operator": "In", "values": ["c", "m", "r"]})
        requirements.add({"key": _GENERATION, "operator": "Gt", "values": ["2"]})


def _ttl(old: Map, key: str, findings: Findings) -> str | None:
    if old.get(key) is None:
        return None
    text = old.text(key)
    if not (text.isascii() and text.isdigit() and len(text) <= 12):
        findings.error(old.where(key), "write a whole number of seconds, such as 30")
        return None
    if isinstance(old[key], str):
        findings.warning(old.where(key), f'"{text}" is read as a number; remove the quotes')
    return f"{int(text) // 3600}h" if int(text) and not int(text) % 3600 else f"{int(text)}s"


def _disruption(old: Map, findings: Findings) -> dict[str, object]:
    consolidation = require_mapping(old, "consolidation", findings)
    refuse_unknown(consolidation, ["enabled"], findings)
    enabled = consolidation.get("enabled")
    if isinstance(enabled, str) and enabled.lower() in ("true", "false"):
        findings.warning(consolidation.where("enabled"), f'"{enabled}" is read as a boolean; remove the quotes')
        enabled = enabled.lower() == "true"
    elif not isinstance(enabled, bool | None):
        findings.error(consolidation.where("enabled"), "write true or false")
    after = _ttl(old, "ttlSecondsAfterEmpty", findings)
    if enabled and after:
        findings.warning(
            old.where("ttlSecondsAfterEmpty"),
            "Karpenter refuses this together with consolidation; "
            f"here consolidation is on, and empty nodes go after {after}; remove one of the two",
        )
    return {
        "consolidationPolicy": "WhenEmptyOrUnderutilized" if enabled else "WhenEmpty",
        "consolidateAfter": after or ("0s" if enabled else "Never"),
        "budgets": [{"nodes": "100%"}],  # a Provisioner has none, where a NodePool would default to 10%
    }


def _node_class(document: Map, old: Map, template: Map, findings: Findings) -> Map | None:
    reference = require_mapping(old, "providerRef", findings)
    refuse_unknown(reference, ["name", "kind", "apiVersion"], findings)
    template.put(
        "nodeClassRef",
        {"group": CLASS_GROUP, "kind": "EC2NodeClass", "name": name_of(document)},
        old.where("providerRef"),
    )
    if old.get("providerRef") is not None:
        if old.get("provider") is not None:
            findings.error(old.where("provider"), "cannot be used together with providerRef; keep one")
        del template.at("nodeClassRef")["name"]
        reference.move("name", template.at("nodeClassRef"))
        return None
    if old.get("provider") is None:
        return None
    inline = Map(old.where("provider"))
    inline.update({"apiVersion": f"{CLASS_GROUP}/v1alpha1", "kind": "AWSNodeTemplate"})
    inline.put("metadata", {"name": name_of(document)}, document.at("metadata").where("name"))
    old.move("provider", inline, "spec")
    for key in ("apiVersion", "kind"):  # early releases wrote these into the provider
        inline.at("spec").pop(key, None)
    return inline
