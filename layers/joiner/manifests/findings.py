"""What reading the manifests found, each with its file, line and field."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"  # a mistake with one possible meaning
    NOTE = "note"  # nothing is wrong with the file


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int = 0
    field: str = ""

    def inside(self, key: str | int, line: int) -> "Place":
        step = f"[{key}]" if isinstance(key, int) else f".{key}" if self.field else key
        return Place(self.file, line, self.field + step)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True, order=True)
class Finding:
    place: Place
    severity: Severity
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.place), self.severity, self.place.field, self.message)))


class Findings:
    def __init__(self) -> None:
        self._found: set[Finding] = set()

    def error(self, place: Place, message: str) -> None:
        self._found.add(Finding(place, Severity.ERROR, message))

    def warning(self, place: Place, message: str) -> None:
        self._found.add(Finding(place, Severity.WARNING, message))

    def note(self, place: Place, message: str) -> None:
        self._found.add(Finding(place, Severity.NOTE, message))

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self)

    def __iter__(self) -> Iterator[Finding]:
        """In file order. Where a field is refused, lesser findings about it are left out."""
        refused = {finding.place for finding in self._found if finding.severity is Severity.ERROR}
        return iter(sorted(f for f in self._found if f.severity is Severity.ERROR or f.place not in refused))


class InvalidInputError(Exception):
    def __init__(self, findings: Findings) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = findings


def closest(word: str, choices: Iterable[str], cutoff: float = 0.75) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].lower(), sorted(by_lower), 1, cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    match = closest(word, choices)
    return f"; did you mean {match}?" if match else ""


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
