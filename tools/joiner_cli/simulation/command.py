"""The `joiner simulate` command."""

import json
from pathlib import Path

from joiner_cli import inputs
from joiner_cli.simulation import engine, report, trace


def run(
    paths: list[str], trace_path: str, catalog_path: str | None, zones: list[str], html: Path | None, as_json: bool
) -> None:
    given = inputs.read(paths, catalog_path, zones)
    result = engine.simulate(given.manifests, given.catalog, zones, trace.read(trace_path))
    print(json.dumps(report.as_json(result, given.catalog.has_formula_prices), indent=2))
