"""Any version of a pool as a v1 NodePool. Fields of another version, or out of place, are moved with a warning."""

import json
import re
from dataclasses import dataclass

from joiner.manifests import tree
from joiner.manifests.dialects import provisioner
from joiner.manifests.dialects.common import relocate, repair_duration
from joiner.manifests.documents import AUTO_MODE, CLASS_GROUP, POOL_GROUP, version_of
from joiner.manifests.findings import Findings
from joiner.manifests.lowering import ADAPTIVE_ANNOTATION
from joiner.manifests.tree import Map, Seq
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import parse_duration

# Where Karpenter's own conversion keeps a v1beta1 pool's kubelet block.
KUBELET_ANNOTATION = "compatibility.karpenter.sh/v1beta1-kubelet-conversion"

_TAINT_FIELDS = ("key", "value", "effect")
_TAINT_TEXT = re.compile(r"(?P<key>[^=:\s]+)(?:=(?P<value>[^=:\s]*))?:(?P<effect>\w+)")
_WRONG_DOMAIN = {
    "karpenter.k8s.aws/capacity-type": labels.CAPACITY_TYPE,
    "karpenter.k8s.aws/instance-type": labels.INSTANCE_TYPE,
    **{key.replace(CLASS_GROUP, POOL_GROUP): key for key in labels.WELL_KNOWN if key.startswith(labels.INSTANCE)},
}


@dataclass(frozen=True)
class Converted:
    pool: Map
    kubelet: Map | None  # which v1 keeps in the node class
    inline_class: Map | None


def to_v1(document: Map, findings: Findings) -> Converted:
    """Converts in place."""
    version, inline = version_of(document), None
    if document["kind"] == "Provisioner":
        inline = provisioner.to_node_pool(document, findings)
    document.put("apiVersion", f"{POOL_GROUP}/v1")
    spec = document.at("spec")
    template = spec.at("template", "spec")
    if version == "v1beta1":
        _beta_template(template, findings)
    if version != "v1alpha5":
        _move_strays(spec, findings)
        _disruption(document, version, findings)
        _class_reference(template, version, findings)
    _label_keys(spec.at("template"), findings)
    if version == "v1alpha5":
        provisioner.add_default_requirements(document)
    elif template and template.get("requirements") is None and "requirement" not in "".join(template).lower():
        findings.warning(template.where("requirements"), "is required, and is read as [], which allows any instance")
        template.put("requirements", [])
    for key in ("taints", "startupTaints"):
        _taints_from_text(template.seq(key), findings)
        _refuse_split_taint(template, key, findings)
    for holder, key in (
        (template, "expireAfter"),
        (template, "terminationGracePeriod"),
        (spec.at("disruption"), "consolidateAfter"),
    ):
        repair_duration(holder, key, findings)
    if spec.get("weight") == 0:
        del spec["weight"]  # the same as unset
    return Converted(document, _take_kubelet(document, template, version, findings), inline)


def _move_strays(spec: Map, findings: Findings) -> None:
    template = spec.at("template")
    for key in ("labels", "annotations"):
        for holder in (template.at("spec"), template, spec):
            if key in holder and template:
                relocate(holder, key, template.ensure("metadata"), "spec.template.metadata", findings)
    for key in ("requirements", "taints", "startupTaints", "nodeClassRef"):
        for holder in (template, spec):
            if key in holder and template:
                relocate(holder, key, template.ensure("spec"), "spec.template.spec", findings)
    for key in ("limits", "weight", "disruption"):
        for holder in (template.at("spec"), template):
            relocate(holder, key, spec, "spec", findings)
    if isinstance(spec.at("limits").get("resources"), Map) and len(spec.at("limits")) == 1:
        findings.warning(
            spec.at("limits").where("resources"), "is a Provisioner's way; put these directly under limits"
        )
        spec.at("limits").move("resources", spec, "limits")


def _beta_template(template: Map, findings: Findings) -> None:
    if template.get("resources") in ({}, {"requests": {}}):  # v1beta1 has the field, and forbids filling it
        del template["resources"]
    for key in ("expireAfter", "terminationGracePeriod"):
        _warn_if_present(template, key, findings)


def _disruption(document: Map, version: str, findings: Findings) -> None:
    spec = document.at("spec")
    disruption, template = spec.at("disruption"), spec.at("template", "spec")
    relocate(disruption, "expireAfter", template, "spec.template.spec", findings, warn=version == "v1")
    policy = disruption.text("consolidationPolicy")
    if policy == "WhenUnderutilized":
        if version == "v1":
            findings.warning(
                disruption.where("consolidationPolicy"), "v1 calls this WhenEmptyOrUnderutilized; write that"
            )
        disruption.put("consolidationPolicy", "WhenEmptyOrUnderutilized")
    elif version == "v1beta1" and policy in ("WhenEmptyOrUnderutilized", "Balanced"):
        _warn_if_present(disruption, "consolidationPolicy", findings)
    if isinstance(spec.get("disruption"), Map) and disruption.get("consolidateAfter") is None:
        if version == "v1" or policy == "WhenEmpty":
            findings.warning(disruption.where("consolidateAfter"), "is required here, and is read as unset; add it")
        disruption.put("consolidateAfter", "0s")
        document.ensure("metadata", "annotations").put(ADAPTIVE_ANNOTATION, "true")
    for budget in disruption.seq("budgets").maps():
        repair_duration(budget, "duration", findings)
        if version == "v1beta1":
            _warn_if_present(budget, "reasons", findings)


def _warn_if_present(holder: Map, key: str, findings: Findings) -> None:
    if holder.get(key) is not None:
        findings.warning(
            holder.where(key), "this is v1 in a v1beta1 pool, and is read as v1 reads it; run joiner convert"
        )


def _class_reference(template: Map, version: str, findings: Findings) -> None:
    reference = template.at("nodeClassRef")
    if not reference:
        return
    group = reference.text("group") or reference.text("apiVersion").partition("/")[0]
    if group == "eks.amazonaws.com" or reference.text("kind") == "NodeClass":
        findings.error(template.where("nodeClassRef"), f"this pool {AUTO_MODE.removeprefix('this ')}")
        reference.put("kind", "EC2NodeClass")
        group = CLASS_GROUP
    elif version == "v1" and ("apiVersion" in reference or not {"group", "kind"} <= reference.keys()):
        findings.warning(
            template.where("nodeClassRef"), f"v1 wants group: {CLASS_GROUP} and kind: EC2NodeClass beside the name"
        )
    reference.pop("apiVersion", None)
    reference.put("group", group or CLASS_GROUP)
    reference.default("kind", "EC2NodeClass")


def _label_keys(template: Map, findings: Findings) -> None:
    for requirement in template.at("spec").seq("requirements").maps():
        key = requirement.text("key")
        if right := _WRONG_DOMAIN.get(key):
            findings.warning(requirement.where("key"), f"{key} is read as {right}; write that")
            requirement.put("key", right)
        elif key.startswith("eks.amazonaws.com/instance-"):
            right = key.replace("eks.amazonaws.com", CLASS_GROUP)
            findings.error(requirement.where("key"), f"{key} is a label of EKS Auto Mode; write {right}")


def _taints_from_text(taints: Seq, findings: Findings) -> None:
    for index, item in enumerate(taints):
        if isinstance(item, str) and (match := _TAINT_TEXT.fullmatch(item)):
            findings.warning(taints.where(index), f"{item} is read as key, value and effect; write those as fields")
            taints[index] = tree.located(
                {name: text for name, text in match.groupdict().items() if text}, taints.where(index)
            )


def _refuse_split_taint(template: Map, key: str, findings: Findings) -> None:
    """With several taints, which value goes with which key would be a guess."""
    taints = template.seq(key)
    pieces = [
        each for each in taints.maps() if each.keys() <= set(_TAINT_FIELDS) and not {"key", "effect"} <= each.keys()
    ]
    if not (any("key" in each for each in pieces) and any("key" not in each for each in pieces)):
        return
    fields = {name: next((each.text(name) for each in pieces if name in each), None) for name in _TAINT_FIELDS}
    right = "\n      ".join(f"{name}: {json.dumps(value)}" for name, value in fields.items() if value is not None)
    findings.error(
        pieces[0].place,
        f"one taint is written as {len(pieces)} list items; only its first line takes a dash:\n    - {right}",
    )
    whole = Seq(taints.place)
    for index, each in enumerate(taints):
        if not any(each is piece for piece in pieces):
            whole.add(each, taints.where(index))
    template.put(key, whole)


def _take_kubelet(document: Map, template: Map, version: str, findings: Findings) -> Map | None:
    annotations = document.at("metadata", "annotations")
    if version == "v1" and template.get("kubelet") is not None:
        findings.warning(
            template.where("kubelet"), "belongs in the EC2NodeClass in v1, and is read as if it were there; move it"
        )
    if saved := annotations.text(KUBELET_ANNOTATION):
        try:
            template.put("kubelet", template.get("kubelet") or json.loads(saved), annotations.where(KUBELET_ANNOTATION))
        except (ValueError, RecursionError):
            findings.error(
                annotations.where(KUBELET_ANNOTATION), "is not JSON; remove it, and set kubelet in the EC2NodeClass"
            )
        del annotations[KUBELET_ANNOTATION]
    if not isinstance(template.get("kubelet"), Map | None):
        findings.error(template.where("kubelet"), "write a mapping of fields here")
    kubelet: Map = tree.copy(template.at("kubelet"))
    template.pop("kubelet", None)
    repair_kubelet(kubelet, findings)
    return kubelet or None


def repair_kubelet(kubelet: Map, findings: Findings) -> None:
    if "containerRuntime" in kubelet:
        findings.warning(
            kubelet.where("containerRuntime"), "has no effect, as every EKS node runs containerd; remove it"
        )
        del kubelet["containerRuntime"]
    key = "evictionMaxPodGracePeriod"
    if isinstance(text := kubelet.get(key), str):
        try:
            seconds = int(parse_duration(text))
        except ValueError:
            return  # the schema will say what is wrong
        findings.warning(kubelet.where(key), f"takes a number of seconds, so {text} is read as {seconds}; write that")
        kubelet.put(key, seconds)
