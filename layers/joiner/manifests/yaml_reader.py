"""YAML and JSON text into trees, read as kubectl reads it, within fixed limits."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from joiner.manifests import placeholders, tree
from joiner.manifests.findings import Findings, Place
from joiner.manifests.tree import Map, Seq

MAX_DEPTH = 64
MAX_ALIAS_VALUES = 100_000  # per file
NO_BREAK_SPACES = "this line is indented with no-break spaces, as copied from a web page; indent with spaces"

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DOCUMENT_START = re.compile(r"^(?=\ufeff?---(?:\s|$))", re.MULTILINE)
_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {
    spelling: value
    for value, words in ((True, ("y", "yes", "true", "on")), (False, ("n", "no", "false", "off")))
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9_]{0,30}|(?P<octal>0[0-7]{1,30})|0x[0-9a-fA-F]{1,30})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?")


class _RefusedError(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


def parse(name: str, text: str, findings: Findings) -> Iterator[tuple[Place, Any]]:
    """Each document that is not empty. They are parsed one by one, so a fault in one hides none in the next."""
    builder, first_line = _Builder(name, findings), 1
    for chunk in _DOCUMENT_START.split(text):
        try:
            yield from builder.documents(re.sub(r"\A\ufeff|(?m:^%YAML .*)", "", chunk), first_line)
        except (yaml.YAMLError, _RefusedError) as error:
            line, message = _explain(error, chunk, first_line)
            findings.error(Place(name, line), message)
        first_line += chunk.count("\n")


class _Builder:
    def __init__(self, name: str, findings: Findings) -> None:
        self._name, self._findings = name, findings
        self._alias_values = 0

    def documents(self, text: str, first_line: int) -> Iterator[tuple[Place, Any]]:
        self._events, self._first_line = yaml.parse(text, _LOADER), first_line
        self._anchors: dict[str, tuple[Any, str | None]] = {}
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                place = Place(self._name, self._line(event))
                if (value := self._node(event, place, "", 0)[0]) is not None:
                    yield place, value

    def _line(self, event: Any) -> int:
        return int(event.start_mark.line) + self._first_line

    def _node(self, event: Any, parent: Place, key: tree.Key, depth: int, line: int = 0) -> tuple[Any, str | None]:
        """The value, and its spelling if it is an unquoted number or boolean."""
        if isinstance(event, yaml.ScalarEvent):
            result = _scalar(event)
        else:
            place = parent.inside(key, line) if depth else parent
            if isinstance(event, yaml.AliasEvent):
                return self._alias(event, place, depth)
            if depth >= MAX_DEPTH:
                raise _RefusedError(self._line(event), _TOO_DEEP)
            build = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            result = build(place, depth + 1), None
        if event.anchor:
            self._anchors[event.anchor] = result
        return result

    def _alias(self, event: Any, place: Place, depth: int) -> tuple[Any, str | None]:
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} has no finished anchor before it in this document; quote it if it is text"
            raise _RefusedError(self._line(event), message)
        value, text = self._anchors[event.anchor]
        level, values = [value], 0
        while level and depth <= MAX_DEPTH:
            values += sum(1 + len(each) // 100 if isinstance(each, str) else 1 for each in level)
            level = [item for each in level if isinstance(each, Map | Seq) for _, item in tree.entries(each)]
            depth += 1
        self._alias_values += values
        if level:
            raise _RefusedError(self._line(event), _TOO_DEEP)
        if self._alias_values > MAX_ALIAS_VALUES:
            raise _RefusedError(self._line(event), f"aliases expand past the limit of {MAX_ALIAS_VALUES:,} values")
        return tree.copy(value, place), text

    def _sequence(self, place: Place, depth: int) -> Seq:
        sequence = Seq(place)
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            index = len(sequence)
            sequence.lines[index] = line = self._line(event)
            value, text = self._node(event, place, index, depth, line)
            sequence.append(value)
            if text is not None:
                sequence.texts[index] = text
        return sequence

    def _mapping(self, place: Place, depth: int) -> Map:
        mapping, merged = Map(place), []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = self._line(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise _RefusedError(line, "a key must be plain text; quote the value if it starts with {")
            key = event.value
            value, text = self._node(next(self._events), place, key, depth, line)
            if key == "<<" and not event.style:
                merged += [(line, each) for each in (value if isinstance(value, Seq) else [value])]
            elif key in mapping:
                self._duplicate(mapping, key, value, line)
            else:
                mapping[key], mapping.lines[key] = value, line
                if text is not None:
                    mapping.texts[key] = text
        for line, source in merged:
            if not isinstance(source, Map):
                raise _RefusedError(line, "<< merges only mappings")
            for key in [key for key in source if key not in mapping]:
                source.move(key, mapping)
                mapping.origins[key] = place.inside(key, source.lines.get(key, line))
        return mapping

    def _duplicate(self, mapping: Map, key: str, value: object, line: int) -> None:
        place, first = mapping.place.inside(key, line), mapping.lines[key]
        if value == mapping[key]:
            self._findings.warning(place, f"duplicate key, with the same value as on line {first}; remove one")
        elif key in ("apiVersion", "kind") and not mapping.place.field:
            raise _RefusedError(line, f"duplicate key {key}, first on line {first}; put a --- line between documents")
        else:
            self._findings.error(place, f"duplicate key, first on line {first}; keep one, or merge the two")


def is_plain_text(text: str) -> bool:
    """Whether it is still text without quotes."""
    return isinstance(_unquoted(text)[0], str)


def _scalar(event: Any) -> tuple[Any, str | None]:
    is_text = event.style or event.tag in ("!", "tag:yaml.org,2002:str")
    return (event.value, None) if is_text else _unquoted(event.value)


def _unquoted(text: str) -> tuple[Any, str | None]:
    if text in _NULLS:
        return None, None
    if text in _BOOLEANS:
        return _BOOLEANS[text], text
    if match := _INTEGER.fullmatch(text):
        return int(text.replace("_", ""), 8 if match["octal"] else 0), text
    return (float(text), text) if _FLOAT.fullmatch(text) else (text, None)


def _explain(error: Exception, chunk: str, first_line: int) -> tuple[int, str]:
    lines = chunk.split("\n")
    if isinstance(error, _RefusedError):
        line, message = error.line, error.message
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line = first_line + min(error.problem_mark.line, len(lines) - 1 - (not lines[-1]))
        start = error.context_mark.line + first_line if error.context_mark else line
        context = f" {error.context} from line {start}" if start != line else ""
        message = f"not valid YAML: {error.problem}{context}; check the indentation, quotes and brackets here"
    else:
        bad = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", chunk)
        return first_line + chunk.count("\n", 0, bad.start() if bad else 0), "holds a control character; remove it"
    if "limit of" in message or "nesting depth" in message:  # the second is libyaml's own limit
        return line, message if "limit of" in message else _TOO_DEEP
    for number, text in enumerate(lines[: line - first_line + 1], first_line):
        if not text.lstrip().startswith("#") and (action := placeholders.HELM.search(text)):
            return number, placeholders.explain(action[0])
        if re.match(r" *\u00a0", text):
            return number, NO_BREAK_SPACES
        if re.search(r"[:-]\u00a0", text):
            return number, "a no-break space follows the : or - here, as copied from a web page; type a plain space"
        if text.startswith("```"):
            return number, "this is a Markdown code fence; remove both ``` lines"
    text = lines[line - first_line]
    if variable := placeholders.VARIABLE.search(text):
        return line, placeholders.explain(variable[0])
    if re.match(r" *\t", text):
        return line, "this line is indented with a tab, which YAML forbids; indent with spaces"
    return line, message
