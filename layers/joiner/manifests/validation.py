"""Checking a tree against a schema. A slip with one possible meaning is repaired in the tree, with a warning."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from joiner.manifests import placeholders, tree
from joiner.manifests.findings import Findings, closest, quoted
from joiner.manifests.tree import Key, Map, Seq
from joiner.manifests.yaml_reader import NO_BREAK_SPACES

Model = TypeVar("Model", bound=BaseModel)

_REPAIR_ROUNDS = 4  # one repair can uncover another, as when `values: 4` becomes a list and then text
_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "list_type": "a list, with each item after a '- '",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of fields",
}


def validate(schema: type[Model], document: Map, findings: Findings) -> Model | None:
    """A result does not mean that the document is valid: `findings` says that."""
    for container, key, value in list(tree.walk(document)):
        if value is None and isinstance(container, Map):
            _drop_null(container, key, findings)
    for round_number in range(_REPAIR_ROUNDS + 1):
        try:
            return schema.model_validate(tree.plain(document))
        except ValidationError as error:
            errors = error.errors(include_url=False)
        if round_number == _REPAIR_ROUNDS or not sum(_repair(document, each, findings) for each in errors):
            break
    misspelt = {
        (*each["loc"][:-1], _meant(schema, each["loc"])) for each in errors if each["type"] == "extra_forbidden"
    }
    for each in errors:
        if not (each["type"] == "missing" and each["loc"] in misspelt):
            container, key = tree.descend(document, _path(each))
            findings.error(container.where(key), _explain(schema, each))
    return _without_faults(schema, document, errors)


def _without_faults(schema: type[Model], document: Map, errors: list[ErrorDetails]) -> Model | None:
    """What is left once the refused optional fields are out, so that later checks can find their faults too."""
    rest = tree.copy(document)
    for container, key in [tree.descend(rest, _path(each)) for each in errors]:
        if isinstance(container, Map):
            container.pop(str(key), None)
    try:
        return schema.model_validate(tree.plain(rest))
    except ValidationError:
        return None


def _drop_null(container: Map, key: str, findings: Findings) -> None:
    """The API server drops a null field too. In a map of text it stands for the empty string."""
    if container.place.field.rpartition(".")[2] in ("labels", "annotations", "tags"):
        findings.warning(container.where(key), 'has no value, and is read as ""; write one')
        container.put(key, "")
    else:
        del container[key]


def _path(error: ErrorDetails) -> list[Key]:
    return [step for step in error["loc"] if step != "[key]"]


def _repair(document: Map, error: ErrorDetails, findings: Findings) -> bool:
    container, key = tree.descend(document, _path(error))
    value, kind = error["input"], error["type"]
    spelling = container.texts.get(key)
    fixed: object
    if kind == "string_type" and spelling is not None:
        fixed, advice = spelling, f'{spelling} is read as the text "{spelling}"; put it in quotes'
    elif kind == "int_type" and isinstance(value, str) and re.fullmatch(r"[0-9]{1,10}", value):
        fixed, advice = int(value), f'"{value}" is read as a number; remove the quotes'
    elif kind == "bool_type" and isinstance(value, str) and value.lower() in ("true", "false"):
        fixed, advice = value.lower() == "true", f'"{value}" is read as a boolean; remove the quotes'
    elif kind == "list_type" and value is not None:
        fixed, advice = _list_of(container, key), "is read as a list of one item; write it as a list"
    elif kind == "literal_error" and error["loc"][-1] != "[key]" and (choice := _same_but_for_case(error)):
        fixed, advice = choice, f"{value} is read as {choice}; write it that way"
    else:
        return False
    findings.warning(container.where(key), advice)
    container[key] = fixed
    container.texts.pop(key, None)
    return True


def _list_of(container: Any, key: Key) -> Seq:
    wrapped = Seq(container.where(key))
    wrapped.add(container[key])
    if key in container.texts:
        wrapped.texts[0] = container.texts[key]
    return wrapped


def _choices(error: ErrorDetails) -> list[str]:
    return re.findall(r"'([^']*)'", expected := error["ctx"]["expected"]) or re.findall(r"[0-9]+", expected)


def _same_but_for_case(error: ErrorDetails) -> str | None:
    return next((choice for choice in _choices(error) if choice.lower() == str(error["input"]).lower()), None)


def _explain(schema: type[BaseModel], error: ErrorDetails) -> str:
    kind, value = error["type"], error["input"]
    if kind == "extra_forbidden":
        return _unknown_field(schema, error["loc"])
    if kind == "missing":
        return "is required; add it"
    if isinstance(value, str) and (placeholder := placeholders.first_in(value)):
        return placeholders.explain(placeholder)
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "literal_error":
        match = closest(str(value), _choices(error))
        return f"{quoted(value)} is not allowed; use {', '.join(_choices(error))}" + (
            f". Did you mean {match}?" if match else ""
        )
    if kind in _EXPECTED:
        found = {list: "a list", dict: "a mapping", type(None): "nothing"}.get(type(value)) or quoted(value)
        return f"found {found}; write {_EXPECTED[kind]}"
    return error["msg"].replace("Input should", "must").replace(" after validation", "").replace("should", "must")


def _unknown_field(schema: type[BaseModel], loc: Sequence[Key]) -> str:
    name = str(loc[-1])
    if name.startswith("\u00a0"):
        return NO_BREAK_SPACES
    if meant := _meant(schema, loc):
        return f"unknown field; did you mean {meant}?"
    if homes := [".".join(path[:-1]) or "the top level" for path in _paths(schema, ()) if path[-1] == name]:
        return f"unknown field here; it belongs under {' or '.join(homes[:3])}"
    return f"unknown field; remove it, or use one of {', '.join(_fields_at(schema, loc[:-1]))}"


def _meant(schema: type[BaseModel], loc: Sequence[Key]) -> str | None:
    return closest(str(loc[-1]), _fields_at(schema, loc[:-1]))


def _fields(schema: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """Each field's name in YAML, and the schema of its value or items."""
    return {
        field.alias or name: next(_schemas_in(field.annotation), None) for name, field in schema.model_fields.items()
    }


def _schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _schemas_in(argument)


def _fields_at(schema: type[BaseModel], loc: Sequence[Key]) -> list[str]:
    for step in loc:  # an index, or the key of a map, leaves the schema as it is
        schema = _fields(schema).get(str(step)) or schema
    return list(_fields(schema))


def _paths(schema: type[BaseModel], prefix: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, inner in _fields(schema).items():
        yield (*prefix, name)
        if inner:
            yield from _paths(inner, (*prefix, name))
