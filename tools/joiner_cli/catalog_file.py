"""Reads and writes the catalogue file that `--catalog` names: a CSV with one row for each instance type."""

import csv
import io
import re
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from joiner.aws.instance_types import ARCHITECTURES, GPU_RESOURCES
from joiner.manifests.findings import Findings, InvalidInputError, Place, Severity, closest_match, quoted
from joiner.manifests.sources import read_paths
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner_local import bundled_types

# The columns that hold a whole number, and the smallest value of each.
_COUNT_MINIMUMS = {"vcpu": 1, "memory_mib": 1, "gpus": 0, "max_enis": 1, "ipv4_per_eni": 1}
_ON_DEMAND = "on_demand_usd_per_hour"
_SPOT = "spot_usd_per_hour"  # the only optional column
_REQUIRED_COLUMNS = ("name", "arch", *_COUNT_MINIMUMS, "gpu_manufacturer", "hypervisor", _ON_DEMAND)
_PRICES = (_ON_DEMAND, _SPOT)
_DOLLAR_SIGN = re.compile(r"US\$|USD|\$|\s")
# A comma that cannot be between thousands, as in 0,768 or 1,5.
_DECIMAL_COMMA = re.compile(r"(?<![0-9])0?,[0-9]|,(?![0-9]{3}(?![0-9]))[0-9]")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:([,.'\u2019\s])[0-9]{3})(?:\1[0-9]{3})*")
_MAX_ERRORS = 20  # later rows are not checked
_HEADER_SEARCH_LINES = 20

Row = dict[str, str]  # by column


def read(path: str | None, zones: Sequence[str]) -> Catalog:
    """Returns the file's catalogue, with every type offered in all of `zones`. Raises InvalidInputError.

    With no path, returns the bundled instance types at illustrative prices.
    """
    bundled = bundled_types.types(zones)
    if path is None:
        return Catalog(bundled)
    findings = Findings()
    catalog = Catalog({}, {}, {})
    for file_name, text in read_paths([path], None, findings):
        try:
            rows = _parse_rows(file_name, text, findings)
            has_decimal_comma = any(_DECIMAL_COMMA.search(row.get(column, "")) for _, row in rows for column in _PRICES)
            for place, written in rows:
                row = written | _plain_numbers(written, has_decimal_comma)
                if findings.count(Severity.ERROR) < _MAX_ERRORS and _validate_row(
                    row, written, place, catalog, findings
                ):
                    name = row["name"]
                    catalog.types[name] = _instance_type(row, bundled.get(name), tuple(zones))
                    catalog.on_demand[name] = float(row[_ON_DEMAND])
                    if row.get(_SPOT):
                        catalog.spot[name] = dict.fromkeys(zones, float(row[_SPOT]))
        except csv.Error as error:
            findings.error(Place(file_name), f"is not CSV: {error}")
    if not catalog.types and not findings.count(Severity.ERROR):
        findings.error(Place(path), "lists no instance type; add a row for each")
    if findings.count(Severity.ERROR):
        raise InvalidInputError(findings)
    return catalog


def as_csv(catalog: Catalog) -> str:
    """Returns the priced instance types as CSV. A row has one spot price, which is the median over the zones."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*_REQUIRED_COLUMNS, _SPOT))
    for name in sorted(catalog.types.keys() & catalog.on_demand.keys()):
        instance_type = catalog.types[name]
        gpus = sum(instance_type.devices.get(resource, 0) for resource in GPU_RESOURCES.values())
        counts = (gpus if column == "gpus" else getattr(instance_type, column) for column in _COUNT_MINIMUMS)
        attributes = (instance_type.attributes.get(key, "") for key in ("gpu-manufacturer", "hypervisor"))
        spot_by_zone = catalog.spot.get(name)
        spot_price = round(statistics.median(spot_by_zone.values()), 6) if spot_by_zone else ""
        writer.writerow((name, instance_type.arch, *counts, *attributes, catalog.on_demand[name], spot_price))
    return text.getvalue()


def _parse_rows(file_name: str, text: str, findings: Findings) -> list[tuple[Place, Row]]:
    """Returns the rows below the header that are not blank, each with its place in the file."""
    lines = text.split("\n")
    # A spreadsheet may put a title or a "sep=" line above the header, and may separate with semicolons or tabs.
    header_index = next((index for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]) if "vcpu" in line.lower()), 0)
    delimiter = max(",;\t|", key=lines[header_index].count)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    header = [cell.strip().lower() for cell in next(reader, [])]
    header_line = header_index + 1
    if missing := [column for column in _REQUIRED_COLUMNS if column not in header]:
        message = f"the header lacks {', '.join(missing)}; it needs {','.join(_REQUIRED_COLUMNS)}"
        findings.error(Place(file_name, header_line), message)
        return []
    for column in filter(None, header):
        if header.count(column) > 1:
            findings.error(Place(file_name, header_line, column), "this column appears twice; keep one")
        elif column not in (*_REQUIRED_COLUMNS, _SPOT) and closest_match(column, [_SPOT], 0.6):
            # Other columns are ignored, so a misspelt spot column would silently lose its prices.
            findings.error(Place(file_name, header_line, column), f"unknown column; did you mean {_SPOT}?")
    rows = []
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        place = Place(file_name, header_index + reader.line_num)
        if any(cells[len(header) :]):
            message = f"has {len(cells)} cells, and the header has {len(header)}; write decimals with a point"
            findings.error(place, message)
        elif any(cells):
            rows.append((place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))))
    return rows


def _plain_numbers(row: Row, has_decimal_comma: bool) -> Row:
    """Returns the row's numbers without the dollar signs, separators and decimal commas that a spreadsheet adds.

    `has_decimal_comma` says that some price in the file shows its comma to be a decimal mark. A cell that could still
    mean two things is left as it is.
    """
    decimal_mark = "," if has_decimal_comma else "."
    plain = {
        column: _DOLLAR_SIGN.sub("", row[column]).replace(decimal_mark, ".") for column in _PRICES if column in row
    }
    for column in _COUNT_MINIMUMS:
        whole = re.sub(rf"[{decimal_mark}]0+$", "", row[column])
        plain[column] = re.sub(r"[^0-9]", "", whole) if _GROUPED.fullmatch(whole) else whole
    return plain


def _validate_row(row: Row, written: Row, place: Place, catalog: Catalog, findings: Findings) -> bool:
    """Adds an error for each invalid cell, quoting it as it was `written`. Returns whether the row is valid."""
    fixes = {}  # by column
    for column, minimum in _COUNT_MINIMUMS.items():
        if not (re.fullmatch(r"[0-9]{1,9}(?:\.0+)?", row[column]) and float(row[column]) >= minimum):
            fixes[column] = f"write a whole number, at least {minimum}"
    price_columns = (_ON_DEMAND, _SPOT) if row.get(_SPOT) else (_ON_DEMAND,)
    for column in price_columns:
        if re.fullmatch(r"[0-9]+,[0-9]{3}", row[column]):
            fixes[column] = "its comma could mark decimals or thousands, so write it with a point, as in 1.536"
        elif not _is_price(row[column]):
            fixes[column] = "write dollars an hour, above zero, as in 0.153"
    if not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", row["name"]):
        fixes["name"] = "write an instance type, such as m7i.large"
    elif row["name"] in catalog.types:
        fixes["name"] = "it is listed twice; keep one row"
    if row["arch"] not in (*ARCHITECTURES, *ARCHITECTURES.values()):
        fixes["arch"] = "write amd64 or arm64"
    has_gpus = "gpus" not in fixes and float(row["gpus"])
    if has_gpus and row["gpu_manufacturer"].lower() not in GPU_RESOURCES:
        fixes["gpu_manufacturer"] = f"write one of {', '.join(GPU_RESOURCES)}"
    for column, fix in fixes.items():
        findings.error(Place(place.file, place.line, column), f"{quoted(written[column])} is not valid; {fix}")
    return not fixes


def _is_price(text: str) -> bool:
    try:
        return 1e-6 <= float(text) < 1e6  # false for "nan" and "inf" too
    except ValueError:
        return False


def _instance_type(row: Row, bundled: InstanceType | None, zones: tuple[str, ...]) -> InstanceType:
    """Returns the row's instance type. Whatever the file has no column for comes from the bundled type of that name."""
    counts = {column: int(float(row[column])) for column in _COUNT_MINIMUMS}
    gpus = counts.pop("gpus")
    manufacturer = row["gpu_manufacturer"].lower()
    base = bundled or InstanceType(row["name"], "", 0, 0, 0, 0)
    devices = {name: count for name, count in base.devices.items() if name not in GPU_RESOURCES.values()}
    attributes = base.attributes | {"hypervisor": row["hypervisor"].lower()}
    if manufacturer and base.attributes.get("gpu-count") == "0":  # a fraction of a GPU, which EC2 counts as none
        gpus = gpus or base.devices.get(GPU_RESOURCES.get(manufacturer, ""), 0)
    elif manufacturer:
        attributes |= {"gpu-manufacturer": manufacturer, "gpu-count": str(gpus)}
    if gpus:
        devices[GPU_RESOURCES[manufacturer]] = gpus
    arch = ARCHITECTURES.get(row["arch"], row["arch"])
    return replace(base, arch=arch, zones=zones, devices=devices, attributes=attributes, **counts)
