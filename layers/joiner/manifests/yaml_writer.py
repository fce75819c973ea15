"""Writes documents as YAML that both Joiner and kubectl read back unchanged."""

from collections.abc import Sequence
from typing import Any

import yaml

from joiner.manifests.yaml_reader import is_text_without_quotes


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out in full each time, with no anchors or aliases."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Writes several lines as a block, and quotes text that would otherwise read as a number, boolean or null."""
    if "\n" in text:
        style = "|"
    elif is_text_without_quotes(text):
        style = None
    else:
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump(documents: Sequence[dict[str, Any]]) -> str:
    """Returns the documents as one YAML stream, with their keys in the order given."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
