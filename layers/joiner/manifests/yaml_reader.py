"""Parses YAML and JSON text into trees (see `tree`), as kubectl reads it, with limits on depth and alias expansion.

The trees are built from PyYAML's events, as its loaders keep no line numbers and hide duplicate keys.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from joiner.manifests import json_events, tree
from joiner.manifests.findings import Findings, Place
from joiner.manifests.tree import Map, Seq
from joiner.manifests.yaml_errors import MAX_DEPTH, TOO_DEEP, LimitError, ParseError, diagnose

MAX_ALIAS_VALUES = 100_000  # a few nested aliases could otherwise expand to billions of values
MAX_VALUES = 2_000_000  # a value can take two bytes of text, and hundreds of bytes of memory
_CHARACTERS_PER_VALUE = 100  # so that long text counts as many values towards MAX_ALIAS_VALUES

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is much faster, where it is installed
_DOCUMENT_START = re.compile(r"^(?=\ufeff?---(?:\s|$))", re.MULTILINE)
_BOM_OR_DIRECTIVE = re.compile(r"\A\ufeff|(?m:^%YAML .*)")

# The unquoted scalars that kubectl does not read as text. It follows YAML 1.1, where `y` and `off` are booleans.
_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {
    spelling: value
    for value, words in ((True, ("y", "yes", "true", "on")), (False, ("n", "no", "false", "off")))
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9_]{0,30}|(?P<octal>0[0-7]{1,30})|0x[0-9a-fA-F]{1,30})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?")

# A value, and its spelling if it is an unquoted number or boolean. A plain tuple, as one is made for every scalar.
_ValueAndSpelling = tuple[Any, str | None]


@dataclass
class ValueCounts:
    """How many values have been built so far. The files of one input share this, and so share the limits."""

    written: int = 0
    from_aliases: int = 0


def parse(name: str, text: str, findings: Findings, counts: ValueCounts | None = None) -> Iterator[tuple[Place, Any]]:
    """Yields the place and value of each document in a file, except empty documents.

    The text is split at `---` and the parts are parsed separately, so that a syntax error in one document does not
    hide the errors in the next.
    """
    counts = counts or ValueCounts()
    builder = _TreeBuilder(name, findings, counts)
    first_line = 1
    for part in _DOCUMENT_START.split(text):
        try:
            yield from builder.documents(_events_of(_BOM_OR_DIRECTIVE.sub("", part)), first_line)
        except (yaml.YAMLError, ParseError) as error:
            line, message = diagnose(error, part, first_line)
            if isinstance(error, yaml.YAMLError) and name.lower().endswith(".json"):
                line, message = _json_fault(part, first_line) or (line, message)
            findings.error(Place(name, line), message)
        if counts.written > MAX_VALUES:
            return
        first_line += part.count("\n")


def _events_of(text: str) -> Iterator[Any]:
    """Returns the events of a text that is JSON, or else YAML. YAML's flow style can start as JSON does."""
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return json_events.parse(text)
    return iter(yaml.parse(text, _LOADER))


def _json_fault(text: str, first_line: int) -> tuple[int, str] | None:
    try:
        json_events.parse(text)
    except json.JSONDecodeError as error:
        return first_line + error.lineno - 1, f"not valid JSON: {error.msg}; check the quotes, commas and brackets here"
    except RecursionError:
        return first_line, TOO_DEEP
    return None


def is_text_without_quotes(text: str) -> bool:
    """Whether `text`, written without quotes, is read as text and not as a number, boolean or null."""
    value, _ = _unquoted_scalar(text)
    return isinstance(value, str)


class _TreeBuilder:
    """Builds the trees of one file's documents."""

    def __init__(self, file_name: str, findings: Findings, counts: ValueCounts) -> None:
        self._file_name = file_name
        self._findings = findings
        self._counts = counts

    def documents(self, events: Iterator[Any], first_line: int) -> Iterator[tuple[Place, Any]]:
        """Yields the non-empty documents in the part of the file that starts on `first_line`."""
        self._events = events
        self._first_line = first_line
        self._anchors: dict[str, _ValueAndSpelling] = {}
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                place = Place(self._file_name, self._line_of(event))
                value, _ = self._node(event, place, key="", depth=0)
                if value is not None:
                    yield place, value

    def _line_of(self, event: Any) -> int:
        return int(event.start_mark.line) + self._first_line

    def _node(self, event: Any, parent: Place, key: tree.Key, depth: int, line: int = 0) -> _ValueAndSpelling:
        """Builds the value that starts at `event`, and consumes the events of everything inside the value."""
        self._counts.written += 1
        if self._counts.written > MAX_VALUES:
            raise LimitError(self._line_of(event), f"the input holds more than the limit of {MAX_VALUES:,} values")
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event)
        else:
            place = parent.inside(key, line) if depth else parent
            if isinstance(event, yaml.AliasEvent):
                return self._alias(event, place, depth)
            if depth >= MAX_DEPTH:
                raise LimitError(self._line_of(event), TOO_DEEP)
            build = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            node = build(place, depth + 1), None
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, event: Any, place: Place, depth: int) -> _ValueAndSpelling:
        """Returns a copy of the anchored value. Conversion edits trees in place, so no value may be shared."""
        line = self._line_of(event)
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} has no finished anchor before it in this document; quote it if it is text"
            raise ParseError(line, message)
        value, spelling = self._anchors[event.anchor]
        # Measure the value one level at a time, before paying for the copy.
        level = [value]
        while level and depth <= MAX_DEPTH:
            self._counts.from_aliases += sum(map(_size_in_values, level))
            level = [child for node in level if isinstance(node, Map | Seq) for _, child in tree.entries(node)]
            depth += 1
        if level:
            raise LimitError(line, TOO_DEEP)
        if self._counts.from_aliases > MAX_ALIAS_VALUES:
            raise LimitError(line, f"aliases expand past the limit of {MAX_ALIAS_VALUES:,} values")
        return tree.copy(value, place), spelling

    def _sequence(self, place: Place, depth: int) -> Seq:
        sequence = Seq(place)
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            index = len(sequence)
            line = self._line_of(event)
            value, spelling = self._node(event, place, index, depth, line)
            sequence.append(value)
            sequence.lines[index] = line
            if spelling is not None:
                sequence.spellings[index] = spelling
        return sequence

    def _mapping(self, place: Place, depth: int) -> Map:
        mapping = Map(place)
        merges: list[tuple[int, object]] = []  # the line and value of each `<<` merge
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = self._line_of(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise ParseError(line, "a key must be plain text; quote the value if it starts with {")
            key = event.value
            value, spelling = self._node(next(self._events), place, key, depth, line)
            if key == "<<" and not event.style:
                sources = value if isinstance(value, Seq) else [value]
                merges += [(line, source) for source in sources]
            elif key in mapping:
                self._report_duplicate_key(mapping, key, value, line)
            else:
                mapping[key] = value
                mapping.lines[key] = line
                if spelling is not None:
                    mapping.spellings[key] = spelling
        # Merges come last, as the mapping's own keys win wherever they are written.
        for line, source in merges:
            _merge(source, mapping, line)
        return mapping

    def _report_duplicate_key(self, mapping: Map, key: str, value: object, line: int) -> None:
        place = mapping.place.inside(key, line)
        earlier_line = mapping.lines[key]
        is_top_level = not mapping.place.field
        if value == mapping[key]:
            self._findings.warning(place, f"duplicate key, with the same value as on line {earlier_line}; remove one")
        elif key in ("apiVersion", "kind") and is_top_level:
            message = f"duplicate key {key}, first on line {earlier_line}; put a --- line between documents"
            raise ParseError(line, message)
        else:
            self._findings.error(place, f"duplicate key, first on line {earlier_line}; keep one, or merge the two")


def _merge(source: object, mapping: Map, line: int) -> None:
    """Applies the `<<: source` on `line`, by moving to `mapping` the keys that it lacks."""
    if not isinstance(source, Map):
        raise ParseError(line, "<< merges only mappings")
    for key in list(source):
        if key not in mapping:
            source.move(key, mapping)
            mapping.origins[key] = mapping.place.inside(key, source.lines.get(key, line))


def _size_in_values(value: object) -> int:
    """Returns what a value, without its children, counts towards MAX_ALIAS_VALUES."""
    return 1 + len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 1


def _scalar(event: Any) -> _ValueAndSpelling:
    """Reads a scalar. One that is quoted, written as a block or tagged as a string is always text."""
    is_text = event.style or event.tag in ("!", "tag:yaml.org,2002:str")
    return (event.value, None) if is_text else _unquoted_scalar(event.value)


def _unquoted_scalar(text: str) -> _ValueAndSpelling:
    if text in _NULLS:
        return None, None
    if text in _BOOLEANS:
        return _BOOLEANS[text], text
    if match := _INTEGER.fullmatch(text):
        base = 8 if match["octal"] else 0  # with 0, int() tells decimal from hexadecimal by the prefix
        return int(text.replace("_", ""), base), text
    if _FLOAT.fullmatch(text):
        return float(text), text
    return text, None
