"""Finds shell variables and Helm template actions that should have been expanded before Joiner read the file."""

import re

from joiner.manifests import tree
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map

# ${NAME}, $(command) or $NAME
VARIABLE = re.compile(r"\$\{[^}\n]{1,200}\}|\$\([^)\n]{1,200}\)|\$[A-Z_][A-Z0-9_]{2,}")
# {{ ... }} that starts with a field, a variable, a comment or one of Helm's keywords
HELM_ACTION = re.compile(
    r"\{\{-?\s*(?:[.$]|/\*|(?:if|else|end|range|with|include|template|define|tpl|toYaml)\b).{0,200}?\}\}"
)
# {{ ... }} that names one of Helm's built-in objects, and so cannot belong to another template language
_HELM_BUILT_IN = re.compile(r"\{\{.{0,100}?\.(?:Values|Release|Chart)\b.{0,100}?\}\}")
# A valid value for each field of a node class that no plan depends on. An id's key starts with its parent's.
_STAND_INS = {
    "role": "unexpanded",
    "instanceProfile": "unexpanded",
    "kmsKeyID": "arn:aws:kms:unexpanded",
    "snapshotID": "snap-unexpanded",
    "owner": "self",
    "ssmParameter": "/unexpanded",
    "amiSelectorTerms.id": "ami-unexpanded",
    "subnetSelectorTerms.id": "subnet-unexpanded",
    "securityGroupSelectorTerms.id": "sg-unexpanded",
    "capacityReservationSelectorTerms.id": "cr-unexpanded",
    "placementGroupSelector.id": "pg-unexpanded",
}


def explain(expression: str) -> str:
    """Returns the message for an unexpanded variable or Helm action."""
    if expression.startswith("{{"):
        return f"{expression} is a Helm template action; render it first: helm template CHART | joiner validate -"
    return f"{expression} is an unexpanded variable; write its value, or expand it first with envsubst or Terraform"


def first_in(text: str) -> str | None:
    """Returns the first Helm action in `text`, or else the first variable, or None."""
    match = HELM_ACTION.search(text) or VARIABLE.search(text)
    return match[0] if match else None


def report(document: Map, findings: Findings) -> None:
    """Reports the unexpanded expressions in the keys and values of a document's spec.

    A variable is only a warning here, as a tag may hold any text. Where a field cannot hold the variable's text, the
    schema reports an error.
    """
    for container, key, value in tree.walk(document.at("spec")):
        for text in (key, value):
            if not isinstance(text, str):
                continue
            if action := _HELM_BUILT_IN.search(text):
                findings.error(container.place_of(key), explain(action[0]))
            elif key == "userData":
                continue  # a script has variables of its own
            elif expression := first_in(text):
                findings.warning(container.place_of(key), explain(expression))


def stand_in_for_variables(node_class: Map, findings: Findings) -> None:
    """For a plan, replaces the variables in those fields of a v1 node class that only a launch needs.

    `report` has warned of each. For a deploy they stay, and the schema refuses them.
    """
    if not findings.only_plans:
        return
    for container, key, value in list(tree.walk(node_class.at("spec"))):
        if not (isinstance(container, Map) and isinstance(value, str) and VARIABLE.search(value)):
            continue
        parent = re.sub(r"\[.*", "", container.place.field.rpartition(".")[2])
        if key == "alias" and "@" in value:  # the family matters to a plan, and its release does not
            container.put(key, value.partition("@")[0] + "@latest")
        elif stand_in := _STAND_INS.get(f"{parent}.{key}") or _STAND_INS.get(key):
            container.put(key, stand_in)
