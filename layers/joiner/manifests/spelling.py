"""Catches a misspelt field in a Kubernetes object, as ignoring the field would give a wrong plan.

Joiner reads only part of each object, so it does not know every valid field. An unknown field is an error only if its
name is close to that of a field that Joiner reads, or if it is directly under a container's `resources`.
"""

from functools import cache
from typing import Any

from msgspec import inspect

from joiner.kube import wire
from joiner.manifests.findings import Findings, closest_match
from joiner.manifests.tree import Map, Seq

_UNCHECKED_FIELDS = ("status", "annotations", "serviceAccount")  # the last is a valid, older name
_type_info = cache(inspect.type_info)


def check_spelling(document: Map, schema: Any, findings: Findings) -> None:
    """Reports the misspelt fields at any depth of `document`. `schema` is the document's struct in `kube.wire`."""
    _check_value(document, _type_info(schema), findings)


def _check_value(value: object, expected: inspect.Type, findings: Findings) -> None:
    if isinstance(expected, inspect.UnionType):
        for alternative in expected.types:
            _check_value(value, alternative, findings)
    elif isinstance(expected, inspect.VarTupleType) and isinstance(value, Seq):
        for item in value:
            _check_value(item, expected.item_type, findings)
    elif isinstance(expected, inspect.StructType) and isinstance(value, Map):
        field_types = {field.encode_name: field.type for field in expected.fields}
        for key in value.keys() - _UNCHECKED_FIELDS:
            if key in field_types:
                _check_value(value[key], field_types[key], findings)
            elif meant := _intended_field(key, frozenset(field_types)):
                findings.error(value.place_of(key), f"unknown field; did you mean {meant}?")
            elif expected.cls is wire.Resources and key != "claims":
                findings.error(value.place_of(key), "unknown field; put it under requests or limits")


@cache  # every pod of a cluster dump has the same unread fields, and comparing names is slow
def _intended_field(key: str, fields: frozenset[str]) -> str | None:
    reordered = (field for field in sorted(fields) if sorted(field) == sorted(key))  # too unlike, if the name is short
    return closest_match(key, fields, cutoff=0.85) or next(reordered, None)
