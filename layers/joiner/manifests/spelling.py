"""Catches a misspelt field in a Kubernetes object, where ignoring it would give a wrong plan.

Joiner reads a part of each object, so it cannot know every field. It refuses only a near miss of one that it reads.
"""

from functools import cache
from typing import Any

from msgspec import inspect

from joiner.kube import wire
from joiner.manifests.findings import Findings, closest
from joiner.manifests.tree import Map, Seq

_UNCHECKED = ("status", "annotations")
_type_info = cache(inspect.type_info)


def check_spelling(document: Map, schema: Any, findings: Findings) -> None:
    _check(document, _type_info(schema), findings)


def _check(value: object, expected: inspect.Type, findings: Findings) -> None:
    if isinstance(expected, inspect.UnionType):
        for each in expected.types:
            _check(value, each, findings)
    elif isinstance(expected, inspect.VarTupleType) and isinstance(value, Seq):
        for item in value:
            _check(item, expected.item_type, findings)
    elif isinstance(expected, inspect.StructType) and isinstance(value, Map):
        fields = {field.encode_name: field.type for field in expected.fields}
        for key in value.keys() - _UNCHECKED:
            if key in fields:
                _check(value[key], fields[key], findings)
            elif meant := _meant(key, frozenset(fields)):
                findings.error(value.where(key), f"unknown field; did you mean {meant}?")
            elif expected.cls is wire.Resources and key != "claims":
                findings.error(value.where(key), "unknown field; put it under requests or limits")


@cache
def _meant(key: str, fields: frozenset[str]) -> str | None:
    return closest(key, fields, 0.85)
