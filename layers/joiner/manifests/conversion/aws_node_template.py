"""Converts a v1alpha1 AWSNodeTemplate's selectors and instance profile to the fields of an EC2NodeClass."""

import itertools
from typing import NamedTuple

from joiner.manifests.conversion.fields import refuse_unknown_fields, require_mapping
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map, Seq
from joiner.model.config.node_class import STACK_ROLE

# Each v1alpha1 selector, and the v1 field that replaces it.
_SELECTOR_FIELDS = {
    "subnetSelector": "subnetSelectorTerms",
    "securityGroupSelector": "securityGroupSelectorTerms",
    "amiSelector": "amiSelectorTerms",
}
_SPEC_FIELDS = (
    *_SELECTOR_FIELDS,
    "amiFamily",
    "instanceProfile",
    "launchTemplate",
    "metadataOptions",
    "tags",
    "userData",
    "blockDeviceMappings",
    "detailedMonitoring",
    "context",
)
# The selector keys that are not tags, and the field of a v1 term that each becomes.
_ID_KEYS = {"aws-ids": "id", "aws::ids": "id"}
_AMI_KEYS = _ID_KEYS | {"aws::name": "name", "aws::owners": "owner"}
_MAX_TERMS = 31  # one more than the schema allows, so that the schema reports too many combinations


class _Criterion(NamedTuple):
    """One key of a v1alpha1 selector."""

    key: str
    term_field: str | None  # None if the key is a tag
    alternatives: list[str]


def to_node_class(document: Map, findings: Findings) -> None:
    """Converts an AWSNodeTemplate in place. `node_class.to_v1` then fills in the older defaults."""
    document.put("kind", "EC2NodeClass")
    spec = document.at("spec")
    # EC2NodeClass fields are accepted too, and are set aside while unknown fields are refused.
    v1_fields = {}
    for key in (*_SELECTOR_FIELDS.values(), "role"):
        if key in spec:
            findings.warning(spec.place_of(key), "is a field of EC2NodeClass, and is read as such; run joiner convert")
            v1_fields[key] = spec.pop(key)
    refuse_unknown_fields(spec, _SPEC_FIELDS, findings)
    spec.update(v1_fields)
    if spec.get("launchTemplate") is not None:
        findings.error(
            spec.place_of("launchTemplate"),
            "Joiner makes its own launch templates; remove this, and set amiSelector, userData and the rest here",
        )
    spec.pop("launchTemplate", None)
    for old_field, new_field in _SELECTOR_FIELDS.items():
        _convert_selector(spec, old_field, new_field, findings)
    if spec.get("instanceProfile") is None:
        spec.put_default("role", STACK_ROLE)  # where Karpenter used its aws.defaultInstanceProfile setting


def _convert_selector(spec: Map, old_field: str, new_field: str, findings: Findings) -> None:
    """Replaces a v1alpha1 selector with the v1 list of terms."""
    selector = require_mapping(spec, old_field, findings)
    place = spec.place_of(old_field)
    if new_field in spec:
        if selector:
            findings.error(place, f"cannot be used together with {new_field}; keep one")
    elif selector:
        term_fields = _AMI_KEYS if old_field == "amiSelector" else _ID_KEYS
        spec.put(new_field, _terms(selector, _criteria(selector, term_fields, findings)), place)
    else:
        spec.origins[new_field] = place  # so that a missing selector is reported under its v1alpha1 name
    spec.pop(old_field, None)


def _criteria(selector: Map, term_fields: dict[str, str], findings: Findings) -> list[_Criterion]:
    """Parses a selector. Commas separate the alternatives in a value, except in an AMI's name."""
    criteria = []
    for key in selector:
        text = selector.text(key)
        if not text:
            findings.error(selector.place_of(key), "write text here; '*' matches any value")
        term_field = term_fields.get(key)
        values = [text] if term_field == "name" else text.split(",")
        criteria.append(_Criterion(key, term_field, [value.strip() or "*" for value in values]))
    ids = next((criterion for criterion in criteria if criterion.term_field == "id"), None)
    if ids and len(criteria) > 1:
        findings.error(selector.place_of(ids.key), "ids cannot be combined with other selectors; keep the ids alone")
        return [ids]
    return criteria


def _terms(selector: Map, criteria: list[_Criterion]) -> Seq:
    """Returns a term for each combination of alternatives, as a v1 term takes only one value for a key."""
    combinations = itertools.product(*(criterion.alternatives for criterion in criteria))
    terms = Seq(selector.place)
    for values in itertools.islice(combinations, _MAX_TERMS):
        term = Map(selector.place)
        for criterion, value in zip(criteria, values, strict=True):
            place = selector.place_of(criterion.key)
            if criterion.term_field:
                term.put(criterion.term_field, value, place)
            else:
                term.ensure("tags").put(criterion.key, value, place)
        terms.add(term)
    return terms
