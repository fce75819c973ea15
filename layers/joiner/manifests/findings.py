"""Errors, warnings and notes about manifests, each with its file, line and field."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

_MAX_COMPARED_LENGTH = 200  # difflib is slow on long text, and no field name is this long


class Severity(StrEnum):
    """How serious a finding is. Only an error makes the input invalid."""

    ERROR = "error"
    WARNING = "warning"  # a mistake with one possible meaning
    NOTE = "note"  # nothing is wrong with the file


@dataclass(frozen=True, order=True)
class Place:
    """A position in the input."""

    file: str
    line: int = 0  # counted from 1; 0 stands for the whole file
    field: str = ""  # a path such as spec.taints[0].key; empty for the whole document

    def inside(self, key: str | int, line: int) -> "Place":
        """Returns the place of a child of this field: a mapping's key or a list's index, written on `line`."""
        if isinstance(key, int):
            field = f"{self.field}[{key}]"
        elif self.field:
            field = f"{self.field}.{key}"
        else:
            field = key
        return Place(self.file, line, field)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True, order=True)
class Finding:
    """One error, warning or note. It prints as `file:line: severity: field: message`."""

    place: Place
    severity: Severity
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.place), self.severity, self.place.field, self.message)))


class Findings:
    """Collects the findings of one run, so that all are reported together. A repeated finding counts once."""

    def __init__(self, only_plans: bool = False) -> None:
        self.only_plans = only_plans  # whether the input is read for a plan alone, and will not be deployed
        self._findings: set[Finding] = set()

    def error(self, place: Place, message: str) -> None:
        self._findings.add(Finding(place, Severity.ERROR, message))

    def deploy_error(self, place: Place, message: str) -> None:
        """Adds a fault that must stop a deploy, and that a plan can go on without."""
        self._findings.add(Finding(place, Severity.WARNING if self.only_plans else Severity.ERROR, message))

    def extend(self, others: Iterable[Finding]) -> None:
        self._findings.update(others)

    def warning(self, place: Place, message: str) -> None:
        self._findings.add(Finding(place, Severity.WARNING, message))

    def note(self, place: Place, message: str) -> None:
        self._findings.add(Finding(place, Severity.NOTE, message))

    def count(self, severity: Severity) -> int:
        """Returns how many of the reported findings have this severity."""
        return sum(finding.severity is severity for finding in self)

    def __iter__(self) -> Iterator[Finding]:
        """Yields the findings in file order, without the warnings and notes about a field that has an error."""
        places_with_errors = {finding.place for finding in self._findings if finding.severity is Severity.ERROR}
        for finding in sorted(self._findings):
            if finding.severity is Severity.ERROR or finding.place not in places_with_errors:
                yield finding


class InvalidInputError(Exception):
    """The input has at least one error. The message lists every finding, one to a line."""

    def __init__(self, findings: Findings) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = findings


def closest_match(word: str, choices: Iterable[str], cutoff: float = 0.75) -> str | None:
    """Returns the choice most like `word`, ignoring case, or None if no similarity (0 to 1) reaches `cutoff`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:_MAX_COMPARED_LENGTH].lower(), sorted(by_lower_case), 1, cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns "; did you mean X?" to end a message with, or the empty string if no choice is close to `word`."""
    match = closest_match(word, choices)
    return f"; did you mean {match}?" if match else ""


def quoted(value: object) -> str:
    """Returns a user's value as a message shows it: its repr, cut to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
