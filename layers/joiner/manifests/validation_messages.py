"""Rewords pydantic's errors as messages that say what to write instead."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from joiner.manifests import unexpanded
from joiner.manifests.findings import closest_match, quoted
from joiner.manifests.tree import Key
from joiner.manifests.yaml_errors import NO_BREAK_SPACES

_EXPECTED_BY_ERROR_TYPE = {
    "string_type": "text",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "list_type": "a list, with each item after a '- '",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of fields",
}
_YAML_TYPE_NAMES = {list: "a list", dict: "a mapping", type(None): "nothing"}


def explain(schema: type[BaseModel], error: ErrorDetails) -> str:
    """Returns the message for an error from validating a document against `schema`."""
    error_type = error["type"]
    value = error["input"]
    if error_type == "extra_forbidden":
        return _explain_unknown_field(schema, error["loc"])
    if error_type == "missing":
        return "is required; add it"
    expression = unexpanded.first_in(value) if isinstance(value, str) else None
    if expression:
        return unexpanded.explain(expression)
    if error_type == "value_error":  # raised by one of the schema's own validators
        return str(error["ctx"]["error"])
    if error_type == "literal_error":
        allowed = allowed_values(error)
        match = closest_match(str(value), allowed)
        hint = f". Did you mean {match}?" if match else ""
        return f"{quoted(value)} is not allowed; use {', '.join(allowed)}{hint}"
    if error_type in _EXPECTED_BY_ERROR_TYPE:
        written = _YAML_TYPE_NAMES.get(type(value)) or quoted(value)
        return f"found {written}; write {_EXPECTED_BY_ERROR_TYPE[error_type]}"
    return error["msg"].replace("Input should", "must").replace(" after validation", "").replace("should", "must")


def allowed_values(error: ErrorDetails) -> list[str]:
    """Returns the choices of a `literal_error`, which pydantic gives only as text: "'a' or 'b'", or "1, 3 or 5"."""
    expected = error["ctx"]["expected"]
    return re.findall(r"'([^']*)'", expected) or re.findall(r"[0-9]+", expected)


def intended_field(schema: type[BaseModel], path: Sequence[Key]) -> str | None:
    """Returns the field that the unknown field at `path` is probably a misspelling of, or None."""
    return closest_match(str(path[-1]), _field_names_at(schema, path[:-1]))


def _explain_unknown_field(schema: type[BaseModel], path: Sequence[Key]) -> str:
    """Says whether the unknown field is badly indented, misspelt or misplaced, or else lists the valid fields."""
    name = str(path[-1])
    if name.startswith("\u00a0"):
        return NO_BREAK_SPACES
    if meant := intended_field(schema, path):
        return f"unknown field; did you mean {meant}?"
    right_parents = [
        ".".join(parent) or "the top level" for *parent, field in _field_paths(schema, ()) if field == name
    ]
    if right_parents:
        return f"unknown field here; it belongs under {' or '.join(right_parents[:3])}"
    return f"unknown field; remove it, or use one of {', '.join(_field_names_at(schema, path[:-1]))}"


def _child_schemas(schema: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """Maps each field's name in YAML to the schema of its value or items, or to None if it has no such schema."""
    return {
        field.alias or name: next(_schemas_in(field.annotation), None) for name, field in schema.model_fields.items()
    }


def _schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yields the schema classes in a type annotation, such as Taint in `list[Taint] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _schemas_in(argument)


def _field_names_at(schema: type[BaseModel], path: Sequence[Key]) -> list[str]:
    """Returns the YAML names of the fields that the mapping at `path` may have."""
    for step in path:  # a list's index or a dict's key leaves the schema as it is
        schema = _child_schemas(schema).get(str(step)) or schema
    return list(_child_schemas(schema))


def _field_paths(schema: type[BaseModel], prefix: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields the path of every field at any depth of the schema."""
    for name, child_schema in _child_schemas(schema).items():
        yield (*prefix, name)
        if child_schema:
            yield from _field_paths(child_schema, (*prefix, name))
