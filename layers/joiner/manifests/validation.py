"""Validates a tree against a pydantic schema. A mistake with one possible meaning is repaired, with a warning."""

import re
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from joiner.manifests import tree, validation_messages
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Key, Map, Seq

Model = TypeVar("Model", bound=BaseModel)

_MAX_REPAIR_ROUNDS = 4  # one repair can uncover another, as when `values: 4` becomes a list and its item then text
_KEY_MARKER = "[key]"  # ends the location of a pydantic error that is about a dict's key, not its value


class _Repair(NamedTuple):
    value: object  # replaces the value that was written
    warning: str


def validate(schema: type[Model], document: Map, findings: Findings) -> Model | None:
    """Returns the document as a `schema` model, after repairing the document in place and reporting its errors.

    A result does not mean that the document is valid: only `findings` says that. Invalid optional fields are left out
    of the result, so that later checks can still run. The result is None if leaving them out does not help.
    """
    _drop_nulls(document, findings)
    for round_number in range(_MAX_REPAIR_ROUNDS + 1):
        try:
            return schema.model_validate(tree.plain(document))
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        if round_number == _MAX_REPAIR_ROUNDS or not _repair_all(document, errors, findings):
            break
    _report(schema, document, errors, findings)
    return _validate_without_invalid_fields(schema, document, errors)


def _drop_nulls(document: Map, findings: Findings) -> None:
    """Drops null fields, as the API server does. A null label, annotation or tag becomes the empty string."""
    for container, key, value in list(tree.walk(document)):
        if value is not None or not isinstance(container, Map):
            continue
        container_name = container.place.field.rpartition(".")[2]
        if container_name in ("labels", "annotations", "tags"):
            findings.warning(container.place_of(key), 'has no value, and is read as ""; write one')
            container.put(key, "")
        else:
            del container[key]


def _locate(document: Map, error: ErrorDetails) -> tuple[Any, Any]:
    """Returns the container and key that an error is about."""
    return tree.descend(document, [step for step in error["loc"] if step != _KEY_MARKER])


def _repair_all(document: Map, errors: list[ErrorDetails], findings: Findings) -> bool:
    """Repairs the errors that have one possible meaning. Returns whether the document changed."""
    has_changed = False
    for error in errors:
        container, key = _locate(document, error)
        if repair := _find_repair(container, key, error):
            findings.warning(container.place_of(key), repair.warning)
            container[key] = repair.value
            container.spellings.pop(key, None)
            has_changed = True
    return has_changed


def _find_repair(container: Any, key: Key, error: ErrorDetails) -> _Repair | None:
    """Returns the repair for missing or needless quotes, a single value in place of a list, or wrong case."""
    value = error["input"]
    spelling = container.spellings.get(key)
    match error["type"]:
        case "string_type" if spelling is not None:
            return _Repair(spelling, f'{spelling} is read as the text "{spelling}"; put it in quotes')
        case "int_type" if isinstance(value, str) and re.fullmatch(r"[0-9]{1,10}", value):
            return _Repair(int(value), f'"{value}" is read as a number; remove the quotes')
        case "bool_type" if isinstance(value, str) and value.lower() in ("true", "false"):
            return _Repair(value.lower() == "true", f'"{value}" is read as a boolean; remove the quotes')
        case "list_type" if value is not None:
            return _Repair(_wrapped_in_list(container, key), "is read as a list of one item; write it as a list")
        case "literal_error" if error["loc"][-1] != _KEY_MARKER:
            for allowed in validation_messages.allowed_values(error):
                if allowed.lower() == str(value).lower():
                    return _Repair(allowed, f"{value} is read as {allowed}; write it that way")
    return None


def _wrapped_in_list(container: Any, key: Key) -> Seq:
    """Returns a list whose only item is `container[key]`, with that value's place and spelling."""
    wrapped = Seq(container.place_of(key))
    wrapped.add(container[key])
    if key in container.spellings:
        wrapped.spellings[0] = container.spellings[key]
    return wrapped


def _report(schema: type[BaseModel], document: Map, errors: list[ErrorDetails], findings: Findings) -> None:
    """Reports the errors. A required field that is misspelt is reported as unknown, and not also as missing."""
    misspelt_paths = {
        (*error["loc"][:-1], validation_messages.intended_field(schema, error["loc"]))
        for error in errors
        if error["type"] == "extra_forbidden"
    }
    for error in errors:
        if error["type"] == "missing" and error["loc"] in misspelt_paths:
            continue
        container, key = _locate(document, error)
        findings.error(container.place_of(key), validation_messages.explain(schema, error))


def _validate_without_invalid_fields(schema: type[Model], document: Map, errors: list[ErrorDetails]) -> Model | None:
    """Validates a copy of the document from which the fields with errors are removed."""
    remainder = tree.copy(document)
    invalid_fields = [_locate(remainder, error) for error in errors]  # located first, as a removal can break a path
    for container, key in invalid_fields:
        if isinstance(container, Map):
            container.pop(str(key), None)
    try:
        return schema.model_validate(tree.plain(remainder))
    except ValidationError:
        return None
