"""Converts a Provisioner or a NodePool of any version to a v1 NodePool.

A field that is misplaced, or that belongs to another API version, is repaired with a warning.
"""

import json
import re
from dataclasses import dataclass

from joiner.manifests import tree
from joiner.manifests.conversion import provisioner
from joiner.manifests.conversion.fields import relocate, repair_duration, require_mapping
from joiner.manifests.documents import CLASS_GROUP, IS_FOR_AUTO_MODE, POOL_GROUP, version_of
from joiner.manifests.findings import Findings
from joiner.manifests.to_model import ADAPTIVE_ANNOTATION
from joiner.manifests.tree import Map, Seq
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import parse_duration

# Where Karpenter's own conversion keeps a v1beta1 pool's kubelet block.
KUBELET_ANNOTATION = "compatibility.karpenter.sh/v1beta1-kubelet-conversion"

_TAINT_FIELDS = ("key", "value", "effect")
# A taint as `kubectl taint` takes it: key=value:effect, or key:effect.
_TAINT_TEXT = re.compile(r"(?P<key>[^=:\s]+)(?:=(?P<value>[^=:\s]*))?:(?P<effect>\w+)")
# Well-known labels written under the wrong domain, each with the right label.
_LABEL_CORRECTIONS = {
    "karpenter.k8s.aws/capacity-type": labels.CAPACITY_TYPE,
    "karpenter.k8s.aws/instance-type": labels.INSTANCE_TYPE,
    **{
        key.replace(CLASS_GROUP, POOL_GROUP): key for key in labels.WELL_KNOWN if key.startswith(labels.INSTANCE_PREFIX)
    },
}


@dataclass(frozen=True)
class ConvertedPool:
    """A v1 NodePool, and the parts of the original pool that v1 keeps in the node class."""

    document: Map
    kubelet: Map | None
    inline_class: Map | None  # an AWSNodeTemplate made from a Provisioner's inline provider


def to_v1(document: Map, findings: Findings) -> ConvertedPool:
    """Converts a pool's document in place."""
    version = version_of(document)
    is_provisioner = document["kind"] == "Provisioner"
    inline_class = provisioner.to_node_pool(document, findings) if is_provisioner else None
    document.put("apiVersion", f"{POOL_GROUP}/v1")
    spec = document.at("spec")
    if not is_provisioner:
        _move_misplaced_fields(spec, findings)
    template_spec = spec.at("template", "spec")  # the moves may have added this block
    if version == "v1beta1":
        _convert_beta_template(template_spec, findings)
    if not is_provisioner:
        _convert_disruption(document, version, findings)
        _convert_class_ref(template_spec, version, findings)
    _repair_requirement_keys(template_spec, findings)
    if is_provisioner:
        provisioner.add_default_requirements(document)
    else:
        _default_to_no_requirements(template_spec, findings)
    for key in ("taints", "startupTaints"):
        _repair_taints_written_as_text(template_spec.seq(key), findings)
        _refuse_split_taint(template_spec, key, findings)
    repair_duration(template_spec, "expireAfter", findings)
    repair_duration(template_spec, "terminationGracePeriod", findings)
    repair_duration(spec.at("disruption"), "consolidateAfter", findings)
    if spec.get("weight") == 0:
        del spec["weight"]  # the same as unset, but the schema starts at 1
    return ConvertedPool(document, _take_kubelet(document, template_spec, version, findings), inline_class)


def _convert_beta_template(template_spec: Map, findings: Findings) -> None:
    if template_spec.get("resources") in ({}, {"requests": {}}):  # v1beta1 has the field, and forbids filling it
        del template_spec["resources"]
    for key in ("expireAfter", "terminationGracePeriod"):
        _warn_of_v1_field(template_spec, key, findings)


def _warn_of_v1_field(parent: Map, key: str, findings: Findings) -> None:
    """Warns if a v1beta1 pool sets `key`, whose place or value only v1 has."""
    if parent.get(key) is not None:
        message = "this is v1 in a v1beta1 pool, and is read as v1 reads it; run joiner convert"
        findings.warning(parent.place_of(key), message)


def _move_misplaced_fields(spec: Map, findings: Findings) -> None:
    """Moves the fields that are written at the wrong level of a NodePool, often where a Provisioner has them."""
    template = spec.at("template")
    for key in ("labels", "annotations"):
        for wrong_parent in (template.at("spec"), template, spec):
            if key in wrong_parent and template:
                relocate(wrong_parent, key, template.ensure("metadata"), "spec.template.metadata", findings)
    for key in ("requirements", "taints", "startupTaints", "nodeClassRef"):
        for wrong_parent in (template, spec):
            if key in wrong_parent and template:
                relocate(wrong_parent, key, template.ensure("spec"), "spec.template.spec", findings)
    for key in ("limits", "weight", "disruption"):
        for wrong_parent in (template.at("spec"), template):
            relocate(wrong_parent, key, spec, "spec", findings)
    limits = spec.at("limits")
    if isinstance(limits.get("resources"), Map) and len(limits) == 1:
        findings.warning(limits.place_of("resources"), "is a Provisioner's way; put these directly under limits")
        limits.move("resources", spec, "limits")


def _convert_disruption(document: Map, version: str, findings: Findings) -> None:
    """Moves expireAfter to the template, renames WhenUnderutilized, and fills in a missing consolidateAfter."""
    spec = document.at("spec")
    disruption = spec.at("disruption")
    template_spec = spec.at("template", "spec")
    relocate(disruption, "expireAfter", template_spec, "spec.template.spec", findings, warn=version == "v1")
    policy = disruption.text("consolidationPolicy")
    if policy == "WhenUnderutilized":
        if version == "v1":
            message = "v1 calls this WhenEmptyOrUnderutilized; write that"
            findings.warning(disruption.place_of("consolidationPolicy"), message)
        disruption.put("consolidationPolicy", "WhenEmptyOrUnderutilized")
    elif version == "v1beta1" and policy in ("WhenEmptyOrUnderutilized", "Balanced"):
        _warn_of_v1_field(disruption, "consolidationPolicy", findings)
    if isinstance(spec.get("disruption"), Map) and disruption.get("consolidateAfter") is None:
        if version == "v1" or policy == "WhenEmpty":
            findings.warning(disruption.place_of("consolidateAfter"), "is required here, and is read as unset; add it")
        disruption.put("consolidateAfter", "0s")
        document.ensure("metadata", "annotations").put(ADAPTIVE_ANNOTATION, "true")
    for budget in disruption.seq("budgets").maps():
        repair_duration(budget, "duration", findings)
        if version == "v1beta1":
            _warn_of_v1_field(budget, "reasons", findings)


def _convert_class_ref(template_spec: Map, version: str, findings: Findings) -> None:
    """Gives nodeClassRef the group and kind that v1 requires, and refuses a reference to EKS Auto Mode's class."""
    class_ref = template_spec.at("nodeClassRef")
    if not class_ref:
        return
    place = template_spec.place_of("nodeClassRef")
    group = class_ref.text("group") or class_ref.text("apiVersion").partition("/")[0]
    has_v1_form = "group" in class_ref and "kind" in class_ref and "apiVersion" not in class_ref
    if group == "eks.amazonaws.com" or class_ref.text("kind") == "NodeClass":
        findings.error(place, f"this pool {IS_FOR_AUTO_MODE}")
        # Corrected, so that the schema does not report the same mistake again.
        class_ref.put("kind", "EC2NodeClass")
        group = CLASS_GROUP
    elif version == "v1" and not has_v1_form:
        findings.warning(place, f"v1 wants group: {CLASS_GROUP} and kind: EC2NodeClass beside the name")
    class_ref.pop("apiVersion", None)
    class_ref.put("group", group or CLASS_GROUP)
    class_ref.put_default("kind", "EC2NodeClass")


def _repair_requirement_keys(template_spec: Map, findings: Findings) -> None:
    """Corrects a well-known label that is under the wrong domain, and refuses EKS Auto Mode's instance labels."""
    for requirement in template_spec.seq("requirements").maps():
        key = requirement.text("key")
        if right_key := _LABEL_CORRECTIONS.get(key):
            findings.warning(requirement.place_of("key"), f"{key} is read as {right_key}; write that")
            requirement.put("key", right_key)
        elif key.startswith("eks.amazonaws.com/instance-"):
            right_key = key.replace("eks.amazonaws.com", CLASS_GROUP)
            findings.error(requirement.place_of("key"), f"{key} is a label of EKS Auto Mode; write {right_key}")


def _default_to_no_requirements(template_spec: Map, findings: Findings) -> None:
    """Reads missing requirements as an empty list, unless the field is there but null or misspelt."""
    mentions_requirements = "requirement" in "".join(template_spec).lower()
    if template_spec and not mentions_requirements:
        message = "is required, and is read as [], which allows any instance"
        findings.warning(template_spec.place_of("requirements"), message)
        template_spec.put("requirements", [])


def _repair_taints_written_as_text(taints: Seq, findings: Findings) -> None:
    for index, taint in enumerate(taints):
        match = _TAINT_TEXT.fullmatch(taint) if isinstance(taint, str) else None
        if match:
            place = taints.place_of(index)
            findings.warning(place, f"{taint} is read as key, value and effect; write those as fields")
            fields = {name: text for name, text in match.groupdict().items() if text}
            taints[index] = tree.located(fields, place)


def _refuse_split_taint(template_spec: Map, key: str, findings: Findings) -> None:
    """Reports a taint whose key, value and effect are separate list items, because each line has a dash.

    It is not repaired: with several taints, which value goes with which key would be a guess.
    """
    taints = template_spec.seq(key)
    fragments = [taint for taint in taints.maps() if _is_taint_fragment(taint)]
    some_have_key = any("key" in fragment for fragment in fragments)
    some_lack_key = any("key" not in fragment for fragment in fragments)
    if not (some_have_key and some_lack_key):
        return
    example_lines = []
    for field in _TAINT_FIELDS:
        values = [fragment.text(field) for fragment in fragments if field in fragment]
        if values:
            example_lines.append(f"{field}: {json.dumps(values[0])}")
    example = "\n      ".join(example_lines)
    findings.error(
        fragments[0].place,
        f"one taint is written as {len(fragments)} list items; only its first line takes a dash:\n    - {example}",
    )
    # Drop the fragments, so that the schema does not report their missing fields too.
    remaining = Seq(taints.place)
    for index, taint in enumerate(taints):
        if not (isinstance(taint, Map) and _is_taint_fragment(taint)):
            remaining.add(taint, taints.place_of(index))
    template_spec.put(key, remaining)


def _is_taint_fragment(taint: Map) -> bool:
    """Whether a list item has only a taint's fields, but lacks the key or the effect."""
    is_complete = "key" in taint and "effect" in taint
    return not is_complete and all(field in _TAINT_FIELDS for field in taint)


def _take_kubelet(document: Map, template_spec: Map, version: str, findings: Findings) -> Map | None:
    """Removes and returns the pool's kubelet block, which is in its template or else in KUBELET_ANNOTATION."""
    if version == "v1" and template_spec.get("kubelet") is not None:
        message = "belongs in the EC2NodeClass in v1, and is read as if it were there; move it"
        findings.warning(template_spec.place_of("kubelet"), message)
    annotations = document.at("metadata", "annotations")
    if kubelet_json := annotations.text(KUBELET_ANNOTATION):
        place = annotations.place_of(KUBELET_ANNOTATION)
        try:
            template_spec.put("kubelet", template_spec.get("kubelet") or json.loads(kubelet_json), place)
        except (ValueError, RecursionError):
            findings.error(place, "is not JSON; remove it, and set kubelet in the EC2NodeClass")
        del annotations[KUBELET_ANNOTATION]
    kubelet: Map = tree.copy(require_mapping(template_spec, "kubelet", findings))
    template_spec.pop("kubelet", None)
    repair_kubelet(kubelet, findings)
    return kubelet or None


def repair_kubelet(kubelet: Map, findings: Findings) -> None:
    """Drops containerRuntime, and turns an evictionMaxPodGracePeriod such as 1m into seconds. Both get a warning."""
    if "containerRuntime" in kubelet:
        message = "has no effect, as every EKS node runs containerd; remove it"
        findings.warning(kubelet.place_of("containerRuntime"), message)
        del kubelet["containerRuntime"]
    key = "evictionMaxPodGracePeriod"
    grace_period = kubelet.get(key)
    if isinstance(grace_period, str):
        try:
            seconds = int(parse_duration(grace_period))
        except ValueError:
            return  # the schema will say what is wrong
        message = f"takes a number of seconds, so {grace_period} is read as {seconds}; write that"
        findings.warning(kubelet.place_of(key), message)
        kubelet.put(key, seconds)
