"""Decoding the API server's JSON, so that one object which does not fit its struct never hides the others."""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from joiner.kube import wire
from joiner.kube.transport import KubeError

Item = TypeVar("Item")

# The kinds for which `decode` knows what to assume in place of the fields that could not be read.
_MAY_BE_PARTIAL = (
    wire.Pod,
    wire.Node,
    wire.Workload,
    wire.PodTemplate,
    wire.PodDisruptionBudget,
    wire.VolumeClaim,
    wire.PersistentVolume,
    wire.StorageClass,
    wire.CsiNode,
    wire.VolumeAttachment,
    wire.Namespace,
)
_MAX_PROBLEM_LENGTH = 200
_MAX_DEPTH = 50  # far deeper than any field that Joiner reads
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(?P<opening>[\[{])|(?P<closing>[\]}])')


def parse(body: bytes, object_type: type[Item]) -> Item:
    """Decodes JSON from the API server as `object_type`. Raises KubeError if the JSON does not fit that type."""
    try:
        item: Item = _decode(body, object_type)
    except msgspec.DecodeError as error:
        raise KubeError(0, f"unreadable answer: {error}") from None
    return item


def parse_object(body: bytes, object_type: type[Item]) -> Item:
    """Decodes one object. An object of a built-in kind that does not fit keeps the fields that do.

    Its metadata is then a PartialMetadata, which says what was wrong.
    """
    try:
        item: Item = _decode(body, object_type)
    except msgspec.DecodeError as error:
        if object_type not in _MAY_BE_PARTIAL:
            raise KubeError(0, f"unreadable answer: {error}") from None
        partial = _readable_part(body, object_type)
        problem = str(error)[-_MAX_PROBLEM_LENGTH:]  # the field's path comes last
        item = replace(partial, metadata=wire.PartialMetadata(**asdict(partial.metadata), problem=problem))
    return item


def parse_page(body: bytes, item_type: type[Item]) -> wire.Page[Item]:
    """Decodes a page of a list: at once if it can, which is quicker, and otherwise object by object."""
    try:
        return parse(body, wire.Page[item_type])  # type: ignore[valid-type]
    except KubeError:
        page = parse(body, wire.Page[msgspec.Raw])
    return wire.Page(page.metadata, [parse_object(bytes(item), item_type) for item in page.items])


def _readable_part(body: bytes, struct_type: Any) -> Any:
    """Returns the struct with each field that cannot be decoded left empty. Unknown fields stay undecoded."""
    written = parse(body, dict[str, msgspec.Raw])
    values = {}
    for field in msgspec.structs.fields(struct_type):
        text = bytes(written.get(field.encode_name, b"null"))
        try:
            values[field.name] = parse(text, field.type)
        except KubeError:
            if isinstance(field.type, type) and issubclass(field.type, wire.Wire):
                values[field.name] = _readable_part(text if text.startswith(b"{") else b"{}", field.type)
            elif field.required:  # a name, or a pod's containers
                values[field.name] = "" if field.type is str else ()
    return struct_type(**values)


def _decode(body: bytes, object_type: Any) -> Any:
    """Decodes JSON of any depth.

    The API server stores managedFields as a client sends them, up to 10,000 levels deep. msgspec recurses even into
    the fields that it skips.
    """
    try:
        return _decoder(object_type).decode(body)
    except RecursionError:
        return _decoder(object_type).decode(_without_deep_values(body))


def _without_deep_values(body: bytes) -> bytes:
    """Returns the JSON with each object and array at _MAX_DEPTH emptied."""
    kept = []
    kept_from = depth = 0
    for token in _STRING_OR_BRACKET.finditer(body):
        if token.lastgroup == "opening":
            depth += 1
            if depth == _MAX_DEPTH:
                kept.append(body[kept_from : token.end()])
                kept_from = len(body)
        elif token.lastgroup == "closing":
            if depth == _MAX_DEPTH:
                kept_from = token.start()
            depth -= 1
    return b"".join((*kept, body[kept_from:]))


@cache  # building a decoder analyses the whole type
def _decoder(object_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(object_type, dec_hook=wire.decode_quantity)
