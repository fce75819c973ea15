"""Decodes a Kubernetes object from a file into its struct in `kube.wire`, and reports an error at its field.

msgspec gives the path and the cause of an error only as text, such as "Expected `str`, got `int` - at `$.spec.x[0]`",
so this module has to parse that text.
"""

import re
from typing import Any, NamedTuple, TypeVar

import msgspec

from joiner.kube import wire
from joiner.manifests import tree
from joiner.manifests.findings import Findings, quoted
from joiner.manifests.spelling import check_spelling
from joiner.manifests.tree import Map, Seq

Wire = TypeVar("Wire")


class _FieldError(NamedTuple):
    """A msgspec error, traced to a field of the document."""

    container: Any
    key: tree.Key
    message: str
    expects_text: bool = False


def decode_object(document: Map, schema: type[Wire], findings: Findings) -> Wire | None:
    """Returns the document as a `schema` struct, or None after reporting why it cannot be decoded.

    The document is repaired in place: a missing name is taken from generateName, null fields are dropped, and an
    unquoted number or boolean becomes text where text is expected.
    """
    metadata = document.at("metadata")
    if not metadata.text("name") and metadata.text("generateName"):
        metadata.put("name", metadata.text("generateName").rstrip("-"))
    if not metadata.text("name"):
        findings.error(metadata.place_of("name"), "is required; add it")
        return None
    for field in ("name", "namespace"):
        name = metadata.text(field)
        if re.search(r"[\t\n]", name):  # the commands print every other control character as an escape
            findings.error(metadata.place_of(field), f"{quoted(name)} holds a tab or a newline; remove it")
            return None
    for container, key, value in list(tree.walk(document)):
        if value is None and isinstance(container, Map):
            del container[key]  # as the API server does
    check_spelling(document, schema, findings)
    while True:  # msgspec stops at the first error, so each repair needs another attempt
        try:
            return msgspec.convert(tree.plain(document), schema, dec_hook=wire.decode_quantity)
        except msgspec.ValidationError as error:
            container, key, message, expects_text = _trace_error(document, str(error))
        if not (expects_text and key in container.spellings):
            findings.error(container.place_of(key), message)
            return None
        text = container.spellings.pop(key)
        container[key] = text
        findings.warning(container.place_of(key), f'{text} is read as the text "{text}"; put it in quotes')


def _trace_error(document: Map, error: str) -> _FieldError:
    """Returns the field that the text of a msgspec error is about, with a message for the user."""
    message, _, path = error.partition(" - at `$")
    container, key = _follow_path(document, path.removesuffix("`"), message)
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return _FieldError(_value_at(container, key), missing[1], "is required; add it")
    if "matching regex" in message:  # only a PodDisruptionBudget has such a field
        return _FieldError(container, key, 'write a number with no quotes, or a percentage such as "50%"')
    if message.startswith("Invalid enum value"):  # msgspec quotes the value in full
        return _FieldError(container, key, f"Invalid enum value {quoted(_value_at(container, key))}")
    message = message.replace("`", "")
    return _FieldError(container, key, message, expects_text=message.startswith("Expected str"))


def _follow_path(document: Map, path: str, message: str) -> tuple[Any, tree.Key]:
    """Returns the container and key at a msgspec path such as `.spec.containers[0].name`."""
    container: Any = document
    key: tree.Key = ""
    while path:
        container = _value_at(container, key)
        if not isinstance(container, Map | Seq):
            break
        if path.startswith("[...]"):  # msgspec does not say which key of a dict is wrong
            return container, _guess_wrong_key(container, message)
        if index := re.match(r"\[(\d+)\]", path):
            key = int(index[1])
            path = path[index.end() :]
        else:
            # A key can contain dots, as an annotation's does, so take the longest key that matches.
            key = max((name for name in container if path.startswith(f".{name}")), key=len)
            path = path.removeprefix(f".{key}")
    return container, key


def _value_at(container: Any, key: tree.Key) -> Any:
    """Returns `container[key]`. The empty key stands for the container itself."""
    return container if key == "" else container[key]


def _guess_wrong_key(mapping: Any, message: str) -> str:
    """Returns the key of `mapping` whose value most likely caused the error."""
    if message.startswith("Expected `str`"):
        return str(next(key for key, value in mapping.items() if not isinstance(value, str)))
    # Otherwise the values are quantities. The error either quotes the value, or the value is not a number or text.
    quoted_in_message = [key for key, value in mapping.items() if message.startswith(repr(str(value))[:60])]
    of_wrong_type = [key for key, value in mapping.items() if isinstance(value, bool | Map | Seq)]
    return str(next(iter(quoted_in_message or of_wrong_type or mapping)))
