"""Parsed YAML that remembers where each value was written, even after conversion has moved it."""

from collections.abc import Iterable, Iterator
from typing import Any

from joiner.manifests.findings import Place

Key = str | int


class Located:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.lines: dict[Key, int] = {}
        self.texts: dict[Key, str] = {}  # how each unquoted number or boolean was spelt
        self.origins: dict[Key, Place] = {}  # of the values that were moved here

    def where(self, key: Key) -> Place:
        return self.origins.get(key) or self.place.inside(key, self.lines.get(key, self.place.line))


class Seq(Located, list[Any]):
    def add(self, value: object, place: Place | None = None) -> None:
        self.origins[len(self)] = place = place or self.place
        self.append(located(value, place))

    def maps(self) -> list["Map"]:
        return [item for item in self if isinstance(item, Map)]


class Map(Located, dict[str, Any]):
    def put(self, key: str, value: object, place: Place | None = None) -> None:
        """Sets a value that conversion made. It is reported at `place`, or where the old value stood."""
        self.origins[key] = place = place or self.where(key)
        self.texts.pop(key, None)
        self[key] = located(value, place)

    def default(self, key: str, value: object) -> None:
        if self.get(key) is None:
            self.put(key, value)

    def move(self, key: str, target: "Map", new_key: str | None = None) -> None:
        if self.get(key) is not None:
            target.put(new_key or key, self[key], self.where(key))
            if key in self.texts:
                target.texts[new_key or key] = self.texts[key]
        self.pop(key, None)

    def at(self, *path: str) -> "Map":
        """The mapping at a path. Where there is none, an empty one that is not part of the tree."""
        found = self
        for key in path:
            found = found[key] if isinstance(found.get(key), Map) else Map(found.where(key))
        return found

    def ensure(self, *path: str) -> "Map":
        found = self
        for key in path:
            found.default(key, {})
            found = found.at(key)
        return found

    def seq(self, key: str) -> Seq:
        value = self.get(key)
        return value if isinstance(value, Seq) else Seq(self.where(key))

    def text(self, key: str) -> str:
        """A scalar as it was written, or the empty string."""
        value = self.get(key)
        return value if isinstance(value, str) else self.texts.get(key, "")


def located(value: object, place: Place) -> Any:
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


def entries(container: Map | Seq) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, Map) else enumerate(container))


def copy(value: Any, place: Place | None = None) -> Any:
    """A deep copy. With `place`, it is reported under that field, on the lines of the original."""
    if not isinstance(value, Map | Seq):
        return value
    twin: Any = type(value)(place or value.place)
    twin.lines, twin.texts, twin.origins = dict(value.lines), dict(value.texts), dict(value.origins)
    items = [(key, copy(item, place and twin.where(key))) for key, item in entries(value)]
    if isinstance(twin, Map):
        twin.update(items)
    else:
        twin.extend(item for _, item in items)
    return twin


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def walk(container: Map | Seq) -> Iterator[tuple[Any, Any, Any]]:
    """Every (container, key, value) beneath, parents first."""
    for key, value in entries(container):
        yield container, key, value
        if isinstance(value, Map | Seq):
            yield from walk(value)


def descend(root: Map, path: Iterable[Key]) -> tuple[Any, Any]:
    """The container and key of the value at a path, or of the first step that is not there."""
    container: Any = root
    steps = list(path)
    for index, key in enumerate(steps):
        child = next((value for name, value in entries(container) if name == key), None)
        if index == len(steps) - 1 or not isinstance(child, Map | Seq):
            return container, key
        container = child
    return root, ""
