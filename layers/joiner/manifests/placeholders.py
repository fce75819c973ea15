"""Variables and template actions that were meant to be filled in before Joiner read the file."""

import re

from joiner.manifests import tree
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map

VARIABLE = re.compile(r"\$\{[^}\n]{1,200}\}|\$\([^)\n]{1,200}\)|\$[A-Z_][A-Z0-9_]{2,}")
HELM = re.compile(r"\{\{-?\s*(?:[.$]|/\*|(?:if|else|end|range|with|include|template|define|tpl|toYaml)\b).{0,200}?\}\}")
_HELM_VALUE = re.compile(r"\{\{.{0,100}?\.(?:Values|Release|Chart)\b.{0,100}?\}\}")


def explain(placeholder: str) -> str:
    if placeholder.startswith("{{"):
        return f"{placeholder} is a Helm template action; render it first: helm template CHART | joiner validate -"
    return f"{placeholder} is an unexpanded variable; write its value, or expand it first with envsubst or Terraform"


def first_in(text: str) -> str | None:
    match = HELM.search(text) or VARIABLE.search(text)
    return match[0] if match else None


def report(document: Map, findings: Findings) -> None:
    """A variable is only a warning here, as a tag may hold any text. A field that cannot hold it refuses it."""
    for container, key, value in tree.walk(document.at("spec")):
        for text in (each for each in (key, value) if isinstance(each, str)):
            if action := _HELM_VALUE.search(text):
                findings.error(container.where(key), explain(action[0]))
            elif key != "userData" and (placeholder := first_in(text)):  # a script has variables of its own
                findings.warning(container.where(key), explain(placeholder))
