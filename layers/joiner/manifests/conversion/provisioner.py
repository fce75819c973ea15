"""Converts a v1alpha5 Provisioner to a v1 NodePool, and writes out the v1alpha5 defaults that v1 does not share."""

from joiner.manifests.conversion.fields import refuse_unknown_fields, require_mapping
from joiner.manifests.documents import CLASS_GROUP, name_of
from joiner.manifests.findings import Findings
from joiner.manifests.to_model import ADAPTIVE_ANNOTATION, PROVISIONER_ANNOTATION
from joiner.manifests.tree import Map
from joiner.model.k8s import labels

_SPEC_FIELDS = (
    "labels",
    "annotations",
    "requirements",
    "taints",
    "startupTaints",
    "provider",
    "providerRef",
    "kubeletConfiguration",
    "limits",
    "weight",
    "consolidation",
    "ttlSecondsAfterEmpty",
    "ttlSecondsUntilExpired",
)
_DEFAULT_REQUIREMENTS = {labels.OS: "linux", labels.ARCH: "amd64", labels.CAPACITY_TYPE: "on-demand"}
_CATEGORY = labels.INSTANCE_PREFIX + "category"
_GENERATION = labels.INSTANCE_PREFIX + "generation"
# A Provisioner that constrains none of these labels gets the default categories and generations.
_INSTANCE_TYPE_LABELS = {labels.INSTANCE_TYPE, labels.INSTANCE_PREFIX + "family", _CATEGORY, _GENERATION}


def to_node_pool(document: Map, findings: Findings) -> Map | None:
    """Converts a Provisioner in place. Returns an AWSNodeTemplate made from its inline provider, if it has one."""
    old_spec = require_mapping(document, "spec", findings)
    refuse_unknown_fields(old_spec, _SPEC_FIELDS, findings)
    document.put("kind", "NodePool")
    document.put("spec", {})
    document.ensure("metadata", "annotations").put(PROVISIONER_ANNOTATION, name_of(document))
    spec = document.at("spec")
    for key in ("labels", "annotations"):
        if old_spec.get(key) is not None:
            old_spec.move(key, spec.ensure("template", "metadata"))
    template_spec = spec.ensure("template", "spec")
    for key in ("requirements", "taints", "startupTaints"):
        old_spec.move(key, template_spec)
    old_spec.move("kubeletConfiguration", template_spec, "kubelet")
    old_spec.move("weight", spec)
    _move_limits(old_spec, spec, findings)
    template_spec.put("expireAfter", _ttl_as_duration(old_spec, "ttlSecondsUntilExpired", findings) or "Never")
    spec.put("disruption", _disruption(old_spec, findings))
    consolidates_at_once = spec.at("disruption").text("consolidateAfter") == "0s"
    if consolidates_at_once and old_spec.get("ttlSecondsAfterEmpty") is None:
        document.at("metadata", "annotations").put(ADAPTIVE_ANNOTATION, "true")  # the author did not ask for "0s"
    return _convert_provider(document, old_spec, template_spec, findings)


def add_default_requirements(document: Map) -> None:
    """Adds v1alpha5's default requirements. v1 has none, so the pool would otherwise also launch spot and arm64."""
    template = document.at("spec", "template")
    template.at("spec").put_default("requirements", [])
    requirements = template.at("spec").seq("requirements")
    written_keys = [requirement.text("key") for requirement in requirements.maps()]
    written_keys += template.at("metadata", "labels").keys()
    constrained_keys = {labels.SYNONYMS.get(key, key) for key in written_keys}
    for key, value in _DEFAULT_REQUIREMENTS.items():
        if key not in constrained_keys:
            requirements.add({"key": key, "operator": "In", "values": [value]})
    if constrained_keys.isdisjoint(_INSTANCE_TYPE_LABELS):
        requirements.add({"key": _CATEGORY, "operator": "In", "values": ["c", "m", "r"]})
        requirements.add({"key": _GENERATION, "operator": "Gt", "values": ["2"]})


def _move_limits(old_spec: Map, spec: Map, findings: Findings) -> None:
    """Moves limits.resources to limits. Resources that are directly under limits are accepted, with a warning."""
    limits = require_mapping(old_spec, "limits", findings)
    has_only_resource_names = all(key in ("cpu", "memory") or "/" in key for key in limits)
    if limits and has_only_resource_names:
        findings.warning(old_spec.place_of("limits"), "a Provisioner's limits belong under limits.resources; move them")
        old_spec.move("limits", spec)
    else:
        refuse_unknown_fields(limits, ["resources"], findings)
        limits.move("resources", spec, "limits")


def _ttl_as_duration(old_spec: Map, key: str, findings: Findings) -> str | None:
    """Returns a ttlSeconds field as a duration, in hours if they are whole, or None if it is unset or invalid."""
    if old_spec.get(key) is None:
        return None
    text = old_spec.text(key)
    if not (text.isascii() and text.isdigit() and len(text) <= 12):
        findings.error(old_spec.place_of(key), "write a whole number of seconds, such as 30")
        return None
    if isinstance(old_spec[key], str):
        findings.warning(old_spec.place_of(key), f'"{text}" is read as a number; remove the quotes')
    seconds = int(text)
    if seconds > 0 and seconds % 3600 == 0:
        return f"{seconds // 3600}h"
    return f"{seconds}s"


def _disruption(old_spec: Map, findings: Findings) -> dict[str, object]:
    """Returns the v1 disruption block for a Provisioner's consolidation and ttlSecondsAfterEmpty."""
    consolidation = require_mapping(old_spec, "consolidation", findings)
    refuse_unknown_fields(consolidation, ["enabled"], findings)
    enabled = consolidation.get("enabled")
    if isinstance(enabled, str) and enabled.lower() in ("true", "false"):
        findings.warning(consolidation.place_of("enabled"), f'"{enabled}" is read as a boolean; remove the quotes')
        enabled = enabled.lower() == "true"
    elif not isinstance(enabled, bool | None):
        findings.error(consolidation.place_of("enabled"), "write true or false")
    empty_ttl = _ttl_as_duration(old_spec, "ttlSecondsAfterEmpty", findings)
    if enabled and empty_ttl:
        findings.warning(
            old_spec.place_of("ttlSecondsAfterEmpty"),
            "Karpenter refuses this together with consolidation; "
            f"here consolidation is on, and empty nodes go after {empty_ttl}; remove one of the two",
        )
    return {
        "consolidationPolicy": "WhenEmptyOrUnderutilized" if enabled else "WhenEmpty",
        "consolidateAfter": empty_ttl or ("0s" if enabled else "Never"),
        "budgets": [{"nodes": "100%"}],  # a Provisioner has no budget, but a NodePool would default to 10%
    }


def _convert_provider(document: Map, old_spec: Map, template_spec: Map, findings: Findings) -> Map | None:
    """Sets nodeClassRef from providerRef, or else to the pool's name. Returns an inline provider as a document."""
    provider_ref = require_mapping(old_spec, "providerRef", findings)
    refuse_unknown_fields(provider_ref, ["name", "kind", "apiVersion"], findings)
    class_ref = {"group": CLASS_GROUP, "kind": "EC2NodeClass", "name": name_of(document)}
    template_spec.put("nodeClassRef", class_ref, old_spec.place_of("providerRef"))
    has_inline_provider = old_spec.get("provider") is not None
    if old_spec.get("providerRef") is not None:
        if has_inline_provider:
            findings.error(old_spec.place_of("provider"), "cannot be used together with providerRef; keep one")
        del template_spec.at("nodeClassRef")["name"]  # so that a providerRef without a name is an error
        provider_ref.move("name", template_spec.at("nodeClassRef"))
        return None
    if not has_inline_provider:
        return None
    inline_class = Map(old_spec.place_of("provider"))
    inline_class.update({"apiVersion": f"{CLASS_GROUP}/v1alpha1", "kind": "AWSNodeTemplate"})
    inline_class.put("metadata", {"name": name_of(document)}, document.at("metadata").place_of("name"))
    old_spec.move("provider", inline_class, "spec")
    for key in ("apiVersion", "kind"):  # early Karpenter releases wrote these into the provider
        inline_class.at("spec").pop(key, None)
    return inline_class
