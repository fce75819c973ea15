"""A v1alpha1 AWSNodeTemplate's selectors and identity, as an EC2NodeClass writes them."""

import itertools

from joiner.manifests.dialects.common import refuse_unknown, require_mapping
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map, Seq
from joiner.model.config.node_class import STACK_ROLE

_SELECTORS = {
    "subnetSelector": "subnetSelectorTerms",
    "securityGroupSelector": "securityGroupSelectorTerms",
    "amiSelector": "amiSelectorTerms",
}
_FIELDS = (
    *_SELECTORS,
    *("amiFamily", "instanceProfile", "launchTemplate", "metadataOptions", "tags", "userData"),
    *("blockDeviceMappings", "detailedMonitoring", "context"),
)
_MAX_TERMS = 31  # one more than the schema takes, which then refuses them


def to_node_class(document: Map, findings: Findings) -> None:
    """Converts in place."""
    document.put("kind", "EC2NodeClass")
    spec = document.at("spec")
    for key in [key for key in (*_SELECTORS.values(), "role") if key in spec]:
        findings.warning(spec.where(key), "is a field of EC2NodeClass, and is read as such; run joiner convert")
    later_fields = {key: spec.pop(key) for key in (*_SELECTORS.values(), "role") if key in spec}
    refuse_unknown(spec, _FIELDS, findings)
    spec.update(later_fields)
    if spec.get("launchTemplate") is not None:
        findings.error(
            spec.where("launchTemplate"),
            "Joiner makes its own launch templates; remove this, and set amiSelector, userData and the rest here",
        )
    spec.pop("launchTemplate", None)
    for old, new in _SELECTORS.items():
        selector = require_mapping(spec, old, findings)
        if selector and new in later_fields:
            findings.error(spec.where(old), f"cannot be used together with {new}; keep one")
        elif selector:
            spec.put(new, _terms(selector, is_image=old == "amiSelector", findings=findings), spec.where(old))
        elif new not in later_fields:
            spec.origins[new] = spec.where(old)
        spec.pop(old, None)
    if spec.get("instanceProfile") is None:
        spec.default("role", STACK_ROLE)  # where Karpenter used its aws.defaultInstanceProfile setting


def _terms(selector: Map, is_image: bool, findings: Findings) -> Seq:
    """A comma in a value lists alternatives. v1 has no such lists, so each combination becomes a term."""
    options: list[list[tuple[str, str, str]]] = []  # for each key: (its source, the v1 field, one value)
    for key in selector:
        if not selector.text(key):
            findings.error(selector.where(key), "write text here; '*' matches any value")
        field = {"aws-ids": "id", "aws::ids": "id"}.get(key, "")
        field = field or ({"aws::name": "name", "aws::owners": "owner"}.get(key, "") if is_image else "")
        values = [selector.text(key)] if field == "name" else selector.text(key).split(",")
        options.append([(key, field, value.strip() or "*") for value in values])
    if (ids := [each for each in options if each[0][1] == "id"]) and len(options) > 1:
        findings.error(selector.where(ids[0][0][0]), "ids cannot be combined with other selectors; keep the ids alone")
        options = ids[:1]
    terms = Seq(selector.place)
    for combination in itertools.islice(itertools.product(*options), _MAX_TERMS):
        term = Map(selector.place)
        for key, field, value in combination:
            (term if field else term.ensure("tags")).put(field or key, value, selector.where(key))
        terms.add(term)
    return terms
