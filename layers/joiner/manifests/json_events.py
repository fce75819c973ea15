"""Reads JSON with the `json` library, as the events that PyYAML would give, so that both become the same trees.

YAML's parser refuses some valid JSON, such as an emoji written as two escapes. `json` gives no line numbers, so those
come from a second look at the text, once it is known to be valid.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

_VALUE_START = re.compile(r'"(?:[^"\\]|\\.)*+"|[{\[]|[^\s,:\]}]+')  # also matches each key
_SPACE = re.compile(r"\s*")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class _Object(list[tuple[str, Any]]):
    """A JSON object's pairs, with any key that is repeated."""


class _Number(str):
    """A number as it was written."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Object, parse_int=_Number, parse_float=_Number, parse_constant=_Number)


def parse(text: str) -> Iterator[yaml.Event]:
    """Returns the events of the JSON values in the text, of which `jq` prints several. Raises JSONDecodeError."""
    values = []
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = _DECODER.raw_decode(text, start)
        values.append(value)
    marks = _marks(text)
    return (event for value in values for event in _events(value, marks))


def _marks(text: str) -> Iterator[Any]:
    """Yields the position of each key and value, in the order of the text."""
    line = counted_to = 0
    for match in _VALUE_START.finditer(text):
        line += text.count("\n", counted_to, match.start())
        counted_to = match.start()
        yield yaml.Mark("", counted_to, line, 0, None, 0)


def _events(value: Any, marks: Iterator[Any]) -> Iterator[yaml.Event]:
    mark = next(marks)
    if isinstance(value, _Object):
        yield yaml.MappingStartEvent(None, None, True, mark)
        for key, item in value:
            yield from _events(key, marks)
            yield from _events(item, marks)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, True, mark)
        for item in value:
            yield from _events(item, marks)
        yield yaml.SequenceEndEvent()
    elif isinstance(value, str) and not isinstance(value, _Number):
        text = _LONE_SURROGATE.sub("\ufffd", value)  # as kubectl does
        yield yaml.ScalarEvent(None, None, (False, True), text, mark, style='"')
    else:
        spelling = str(value) if isinstance(value, _Number) else json.dumps(value)
        yield yaml.ScalarEvent(None, None, (True, False), spelling, mark)
