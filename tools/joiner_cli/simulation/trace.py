"""Reads the trace that `--trace` names: a CSV with one row for each pod."""

import csv
import io
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from joiner.manifests.findings import Findings, InvalidInputError, Place, closest_match, quoted
from joiner.manifests.sources import read_paths
from joiner.model.k8s.quantities import CPU, MEMORY, MIB, Resources

GPU = "nvidia.com/gpu"
MAX_DAYS = 400  # a longer trace most likely counts in milliseconds

_TIME_COLUMNS = ("arrive_s", "leave_s")
_MAX_REQUESTS = {"cpu_milli": 10**9, "memory_mib": 10**9, "gpus": 10**4}  # by column
_REQUIRED_COLUMNS = (*_TIME_COLUMNS, "cpu_milli", "memory_mib", "group")
_OPTIONAL_COLUMNS = ("gpus", "kind", "revision")
_LATEST_SECOND = 10**10
_MAX_NAME_LENGTH = 253
_MAX_BAD_ROWS = 20  # later rows are not checked
_HEADER_SEARCH_LINES = 20
_DECIMAL_COMMA = re.compile(r"[0-9.]+,[0-9,.]+")
_THOUSANDS_POINT = re.compile(r"[1-9][0-9]{0,2}(\.[0-9]{3})+")

_Row = dict[str, str]  # by column


class TracePod(NamedTuple):
    """One row of a trace. Its times are in the trace's seconds, rounded up."""

    arrives_at: int
    leaves_at: float  # infinity for a pod that stays to the end
    cpu_milli: int
    memory_mib: int
    gpus: int
    group: str
    is_job: bool = False
    revision: str = ""  # a Deployment has a ReplicaSet for each

    @property
    def requests(self) -> Resources:
        return {CPU: self.cpu_milli, MEMORY: self.memory_mib * MIB, GPU: self.gpus}


@dataclass(frozen=True)
class Trace:
    """The pods of a trace, and the span from its first arrival to its last event."""

    pods: list[TracePod]
    start: int
    end: int

    @classmethod
    def of(cls, pods: list[TracePod]) -> "Trace":
        times = [time for pod in pods for time in (pod.arrives_at, pod.leaves_at) if time < math.inf]
        return cls(pods, int(min(times)), int(max(times)))

    @property
    def pod_days(self) -> float:
        return sum(min(pod.leaves_at, self.end) - pod.arrives_at for pod in self.pods) / 86400


def read(path: str) -> Trace:
    """Returns the trace in a file, or on standard input for "-". Raises InvalidInputError."""
    findings = Findings()
    pods: list[TracePod] = []
    if path != "-" and Path(path).is_dir():
        findings.error(Place(path), "is a folder; give one CSV file")
    else:
        for file_name, text in read_paths([path], sys.stdin.buffer if path == "-" else None, findings):
            pods = _parse(file_name, text, findings)
    if not any(findings) and (problem := _problem_with_span(pods)):
        findings.error(Place(path), problem)
    if any(findings):
        raise InvalidInputError(findings)
    return Trace.of(pods)


def _problem_with_span(pods: list[TracePod]) -> str | None:
    if not pods:
        return "lists no pod; add a row for each"
    trace = Trace.of(pods)
    if trace.end == trace.start:
        return "spans no time; give some pod a leave_s that is after its arrive_s"
    if (days := (trace.end - trace.start) / 86400) > MAX_DAYS:
        return f"spans {days:,.0f} days, and the limit is {MAX_DAYS}; write times in seconds"
    return None


def _parse(file_name: str, text: str, findings: Findings) -> list[TracePod]:
    pods = []
    bad_rows = 0
    for place, row, surplus, delimiter in _rows(file_name, text, findings):
        fixes = _fixes_of_separators(row, delimiter) or _fixes(row)
        if surplus:
            findings.error(place, "has more cells than the header; write decimals with a point, and quote commas")
        elif fixes:
            for column, fix in fixes.items():
                findings.error(Place(file_name, place.line, column), f"{quoted(row[column])} is not valid; {fix}")
        else:
            pods.append(_pod(row))
            continue
        bad_rows += 1
        if bad_rows == _MAX_BAD_ROWS:
            break
    return pods


def _rows(file_name: str, text: str, findings: Findings) -> Iterator[tuple[Place, _Row, bool, str]]:
    """Yields each row that is not blank: its place, its cells, whether it has more than the header, its delimiter."""
    lines = text.split("\n")
    # A spreadsheet may put a title or a "sep=" line above the header, and may separate with semicolons or tabs.
    top = enumerate(lines[:_HEADER_SEARCH_LINES])
    header_index = next((index for index, line in top if "cpu_milli" in line.lower()), 0)
    delimiter = max(",;\t|", key=lines[header_index].count)
    stream = io.StringIO("\n".join(lines[header_index:]))
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_index + 1  # where the row that is being read begins
    try:
        header = [cell.strip().lower() for cell in next(reader, [])]
        if not _check_header(header, Place(file_name, line), findings):
            return
        blank = dict.fromkeys((*header, *_OPTIONAL_COLUMNS), "")
        line = header_index + reader.line_num + 1
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                row = blank | dict(zip(header, cells, strict=False))
                yield Place(file_name, line), row, any(cells[len(header) :]), delimiter
            line = header_index + reader.line_num + 1
    except csv.Error as error:
        findings.error(Place(file_name, line), f"is not CSV: {error}; check its quotes")


def _check_header(header: list[str], place: Place, findings: Findings) -> bool:
    """Adds an error to `findings` for each fault of the header, and returns whether it has none."""
    if missing := [column for column in _REQUIRED_COLUMNS if column not in header]:
        findings.error(place, f"the header lacks {', '.join(missing)}; it needs {','.join(_REQUIRED_COLUMNS)}")
    absent = [column for column in _OPTIONAL_COLUMNS if column not in header]
    for column in filter(None, header):
        column_place = Place(place.file, place.line, column)
        if column in (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS):
            if header.count(column) > 1:
                findings.error(column_place, "this column appears twice; keep one")
        elif meant := closest_match(column, absent):  # other columns are ignored, so this one would be lost silently
            findings.error(column_place, f"unknown column; did you mean {meant}?")
    return not any(findings)


def _fixes_of_separators(row: _Row, delimiter: str) -> dict[str, str]:
    """Returns what to write in place of each number whose points or commas could mean decimals or thousands.

    A spreadsheet that separates cells with anything but commas may write 1200 as 1.200.
    """
    fixes = {}
    for column in (*_TIME_COLUMNS, *_MAX_REQUESTS):
        if _DECIMAL_COMMA.fullmatch(row[column]):
            fixes[column] = "write decimals with a point, and no comma between thousands"
        elif delimiter != "," and _THOUSANDS_POINT.fullmatch(row[column]):
            fixes[column] = "its point could mark decimals or thousands, so write a whole number with no point"
    return fixes


def _fixes(row: _Row) -> dict[str, str]:
    """Returns what to write in place of each invalid cell, by column."""
    fixes = {}
    if not 0 <= _number(row["arrive_s"]) <= _LATEST_SECOND:
        fixes["arrive_s"] = f"write seconds, not milliseconds, as a number from 0 to {_LATEST_SECOND:,}"
    elif row["leave_s"] and not _number(row["arrive_s"]) <= _number(row["leave_s"]) <= _LATEST_SECOND:
        fixes["leave_s"] = f"write a number of seconds from its arrive_s of {row['arrive_s']}, or nothing"
    for column, most in _MAX_REQUESTS.items():
        is_omitted = column == "gpus" and not row[column]
        number = _number(row[column])
        if not (is_omitted or (0 <= number <= most and number.is_integer())):
            fixes[column] = f"write a whole number from 0 to {most:,}, with no unit"
    if not (0 < len(row["group"]) <= _MAX_NAME_LENGTH and row["group"].isprintable()):
        fixes["group"] = f"write the name of the pod's workload, in up to {_MAX_NAME_LENGTH} printable characters"
    if row["kind"].lower() not in ("", "deployment", "job"):
        fixes["kind"] = "write Deployment or Job"
    return fixes


def _number(text: str) -> float:
    """Returns the number in a cell, or else NaN, which is within no range."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _pod(row: _Row) -> TracePod:
    return TracePod(
        arrives_at=math.ceil(float(row["arrive_s"])),
        leaves_at=math.ceil(float(row["leave_s"])) if row["leave_s"] else math.inf,
        cpu_milli=int(float(row["cpu_milli"])),
        memory_mib=int(float(row["memory_mib"])),
        gpus=int(float(row["gpus"] or 0)),
        group=row["group"],
        is_job=row["kind"].lower() == "job",
        revision=row["revision"],
    )
