"""Parsed YAML that remembers where each value was written, even after conversion to v1 has moved the value.

`Map` is a dict and `Seq` is a list. Their accessors return an empty value for a missing or mistyped field, so that
conversion and checks can run on a document that is not yet known to be valid.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from joiner.manifests.findings import Place

Key = str | int  # a mapping's key or a list's index


class Located:
    """A container's own place in the input, and the places of its values."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.lines: dict[Key, int] = {}  # the line on which each key or item was written
        self.spellings: dict[Key, str] = {}  # how each unquoted number or boolean was written: 1.30 is not "1.3"
        self.origins: dict[Key, Place] = {}  # where to report the values that were moved or added here

    def place_of(self, key: Key) -> Place:
        """Returns where to report a finding about `key`. A missing key is reported on the container's line."""
        return self.origins.get(key) or self.place.inside(key, self.lines.get(key, self.place.line))


class Seq(Located, list[Any]):
    """A YAML list."""

    def add(self, value: object, place: Place | None = None) -> None:
        """Appends a value that conversion made. Findings about the value go to `place`, or else to the list."""
        place = place or self.place
        self.origins[len(self)] = place
        self.append(located(value, place))

    def maps(self) -> list["Map"]:
        """Returns the items that are mappings."""
        return [item for item in self if isinstance(item, Map)]


class Map(Located, dict[str, Any]):
    """A YAML mapping."""

    def put(self, key: str, value: object, place: Place | None = None) -> None:
        """Sets a value that conversion made. Findings about the value go to `place`, or where the old value stood."""
        place = place or self.place_of(key)
        self.origins[key] = place
        self.spellings.pop(key, None)
        self[key] = located(value, place)

    def put_default(self, key: str, value: object) -> None:
        """Sets `key` if it is missing or null."""
        if self.get(key) is None:
            self.put(key, value)

    def move(self, key: str, target: "Map", new_key: str | None = None) -> None:
        """Moves a value to `target`, along with its place and spelling. A null value is dropped."""
        if self.get(key) is not None:
            target_key = new_key or key
            target.put(target_key, self[key], self.place_of(key))
            if key in self.spellings:
                target.spellings[target_key] = self.spellings[key]
        self.pop(key, None)

    def at(self, *path: str) -> "Map":
        """Returns the mapping at a path, or else an empty mapping that is not part of the tree."""
        mapping = self
        for key in path:
            child = mapping.get(key)
            mapping = child if isinstance(child, Map) else Map(mapping.place_of(key))
        return mapping

    def ensure(self, *path: str) -> "Map":
        """Like `at`, but first adds an empty mapping for each step of the path that is missing or null."""
        mapping = self
        for key in path:
            mapping.put_default(key, {})
            mapping = mapping.at(key)
        return mapping

    def seq(self, key: str) -> Seq:
        """Returns the list under `key`, or else an empty list that is not part of the tree."""
        value = self.get(key)
        return value if isinstance(value, Seq) else Seq(self.place_of(key))

    def text(self, key: str) -> str:
        """Returns the scalar under `key` as it was written, or else the empty string."""
        value = self.get(key)
        return value if isinstance(value, str) else self.spellings.get(key, "")


def located(value: object, place: Place) -> Any:
    """Returns `value` with its plain dicts and lists turned into Maps and Seqs that are reported at `place`."""
    if isinstance(value, Located) or not isinstance(value, dict | list):
        return value
    if isinstance(value, dict):
        mapping = Map(place)
        for key, item in value.items():
            mapping.put(key, item, place)
        return mapping
    sequence = Seq(place)
    for item in value:
        sequence.add(item)
    return sequence


def plain(value: Any) -> Any:
    """Returns a deep copy of `value` made of plain dicts and lists. The reverse of `located`."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


def entries(container: Map | Seq) -> list[tuple[Any, Any]]:
    """Returns a mapping's (key, value) pairs or a list's (index, item) pairs."""
    return list(container.items() if isinstance(container, Map) else enumerate(container))


def copy(value: Any, place: Place | None = None) -> Any:
    """Returns a deep copy. With `place`, the copy is reported under that field, but on the lines of the original."""
    if not isinstance(value, Map | Seq):
        return value
    duplicate: Any = type(value)(place or value.place)
    duplicate.lines = dict(value.lines)
    duplicate.spellings = dict(value.spellings)
    duplicate.origins = dict(value.origins)
    for key, item in entries(value):
        item_copy = copy(item, duplicate.place_of(key) if place else None)
        if isinstance(duplicate, Map):
            duplicate[key] = item_copy
        else:
            duplicate.append(item_copy)
    return duplicate


def walk(container: Map | Seq) -> Iterator[tuple[Any, Any, Any]]:
    """Yields (container, key, value) for every value at any depth, parents before their children."""
    for key, value in entries(container):
        yield container, key, value
        if isinstance(value, Map | Seq):
            yield from walk(value)


def descend(root: Map, path: Iterable[Key]) -> tuple[Any, Any]:
    """Returns the container and key of the value at a path, or of the first step that cannot be followed."""
    container: Any = root
    steps = list(path)
    for index, key in enumerate(steps):
        child = next((value for name, value in entries(container) if name == key), None)
        is_last_step = index == len(steps) - 1
        if is_last_step or not isinstance(child, Map | Seq):
            return container, key
        container = child
    return root, ""
