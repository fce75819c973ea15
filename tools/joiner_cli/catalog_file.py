"""The catalogue file that `--catalog` names: a CSV with one row for each instance type."""

import csv
import io
import math
import re
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from joiner.aws.instance_types import ARCHITECTURES, GPU_RESOURCES
from joiner.manifests.findings import Findings, InvalidInputError, Place, Severity, closest, quoted
from joiner.manifests.sources import read_paths
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner_local import bundled_types

_COUNTS = {"vcpu": 1, "memory_mib": 1, "gpus": 0, "max_enis": 1, "ipv4_per_eni": 1}  # with the least of each
_ON_DEMAND, _SPOT = "on_demand_usd_per_hour", "spot_usd_per_hour"
COLUMNS = ("name", "arch", *_COUNTS, "gpu_manufacturer", "hypervisor", _ON_DEMAND)
_MAX_FAULTS = 20


def read(path: str | None, zones: Sequence[str]) -> Catalog:
    """With no path, the bundled types at formula prices."""
    known = bundled_types.types(zones)
    if path is None:
        return Catalog(known)
    findings, catalog = Findings(), Catalog({}, {}, {})
    for name, text in read_paths([path], None, findings):
        try:
            for place, row in _rows(name, text, findings):
                if findings.count(Severity.ERROR) < _MAX_FAULTS and _is_valid(row, place, catalog, findings):
                    catalog.types[row["name"]] = _instance_type(row, known.get(row["name"]), tuple(zones))
                    catalog.on_demand[row["name"]] = float(row[_ON_DEMAND])
                    if row.get(_SPOT):
                        catalog.spot[row["name"]] = dict.fromkeys(zones, float(row[_SPOT]))
        except csv.Error as error:
            findings.error(Place(name), f"is not CSV: {error}")
    if not catalog.types and not findings.count(Severity.ERROR):
        findings.error(Place(path), "lists no instance type; add a row for each")
    if findings.count(Severity.ERROR):
        raise InvalidInputError(findings)
    return catalog


def as_csv(catalog: Catalog) -> str:
    """A file has one spot price for all zones, so it is their median."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*COLUMNS, _SPOT))
    for name in sorted(catalog.types.keys() & catalog.on_demand.keys()):
        kind, spot = catalog.types[name], catalog.spot.get(name)
        gpus = sum(kind.devices.get(resource, 0) for resource in GPU_RESOURCES.values())
        counts = (gpus if column == "gpus" else getattr(kind, column) for column in _COUNTS)
        notes = (kind.attributes.get(column, "") for column in ("gpu-manufacturer", "hypervisor"))
        median = round(statistics.median(spot.values()), 6) if spot else ""
        writer.writerow((name, kind.arch, *counts, *notes, catalog.on_demand[name], median))
    return text.getvalue()


def _rows(name: str, text: str, findings: Findings) -> list[tuple[Place, dict[str, str]]]:
    lines = text.split("\n")
    # A spreadsheet may put a title or a "sep=" line above the header, and separate with semicolons or tabs.
    start = next((index for index, line in enumerate(lines[:20]) if "vcpu" in line.lower()), 0)
    reader = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count), skipinitialspace=True)
    header = [cell.strip().lower() for cell in next(reader, [])]
    if missing := [column for column in COLUMNS if column not in header]:
        findings.error(Place(name, start + 1), f"the header lacks {', '.join(missing)}; it needs {','.join(COLUMNS)}")
        return []
    for column in filter(None, header):
        if header.count(column) > 1:
            findings.error(Place(name, start + 1, column), "this column appears twice; keep one")
        elif column not in (*COLUMNS, _SPOT) and closest(column, [_SPOT], 0.6):
            findings.error(Place(name, start + 1, column), f"unknown column; did you mean {_SPOT}?")
    rows = []
    for row in reader:
        cells, place = [cell.strip() for cell in row], Place(name, start + reader.line_num)
        if any(cells[len(header) :]):
            findings.error(
                place, f"has {len(cells)} cells, and the header has {len(header)}; write decimals with a point"
            )
        elif any(cells):
            rows.append((place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))))
    return rows


def _is_valid(row: dict[str, str], place: Place, catalog: Catalog, findings: Findings) -> bool:
    fixes = {
        column: f"write a whole number, at least {least}"
        for column, least in _COUNTS.items()
        if not (re.fullmatch(r"[0-9]{1,9}(?:\.0+)?", row[column]) and float(row[column]) >= least)
    }
    fixes |= {
        column: "write dollars an hour, above zero, as in 0.153"
        for column in (_ON_DEMAND, _SPOT)
        if (column == _ON_DEMAND or row.get(column)) and not _is_price(row[column])
    }
    if not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", row["name"]):
        fixes["name"] = "write an instance type, such as m7i.large"
    elif row["name"] in catalog.types:
        fixes["name"] = "it is listed twice; keep one row"
    if row["arch"] not in (*ARCHITECTURES, *ARCHITECTURES.values()):
        fixes["arch"] = "write amd64 or arm64"
    if "gpus" not in fixes and float(row["gpus"]) and row["gpu_manufacturer"].lower() not in GPU_RESOURCES:
        fixes["gpu_manufacturer"] = f"write one of {', '.join(GPU_RESOURCES)}"
    for column, fix in fixes.items():
        findings.error(Place(place.file, place.line, column), f"{quoted(row[column])} is not valid; {fix}")
    return not fixes


def _is_price(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and 1e-6 <= float(text) < 1e6
    except ValueError:
        return False


def _instance_type(row: dict[str, str], known: InstanceType | None, zones: tuple[str, ...]) -> InstanceType:
    """The file decides what it has columns for. The other labels come from the bundled type of that name."""
    counts = {column: int(float(row[column])) for column in _COUNTS}
    gpus, maker = counts.pop("gpus"), row["gpu_manufacturer"].lower()
    base = known or InstanceType(row["name"], "", 0, 0, 0, 0)
    devices = {name: count for name, count in base.devices.items() if name not in GPU_RESOURCES.values()}
    attributes = base.attributes | {"hypervisor": row["hypervisor"].lower()}
    if maker:
        attributes |= {"gpu-manufacturer": maker, "gpu-count": str(gpus)}
    if gpus:
        devices[GPU_RESOURCES[maker]] = gpus
    arch = ARCHITECTURES.get(row["arch"], row["arch"])
    return replace(base, arch=arch, zones=zones, devices=devices, attributes=attributes, **counts)
