"""The `joiner simulate` command: reads its input, runs the simulation under a progress bar, and prints the report."""

import json
import sys
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import Progress

from joiner.manifests.findings import InvalidInputError
from joiner.model.ec2.catalog import SPOT
from joiner_cli import inputs
from joiner_cli.deployed import CommandError
from joiner_cli.output import console, say, warn
from joiner_cli.page_path import check_page_path
from joiner_cli.simulation import engine, report, trace, views

_MAX_NAMED_GROUPS = 5


def run(
    paths: list[str], trace_path: str, catalog_path: str | None, zones: str | None, html: Path | None, as_json: bool
) -> None:
    if html:
        check_page_path(html, [*paths, trace_path, catalog_path])
    given = inputs.read_for_plan(paths, catalog_path, zones)
    if not given.manifests.config.pools:
        raise CommandError("there is no NodePool to simulate; add one to the paths")
    try:
        played = trace.read(trace_path)
    except InvalidInputError as error:
        say(str(error))
        raise typer.Exit(1) from None

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Simulating", total=played.end - played.start)
        result = engine.simulate(
            given.manifests,
            given.catalog,
            given.zones,
            played,
            on_progress=lambda done: progress.update(task, completed=done),
        )

    summary = report.as_json(result, given.catalog.has_formula_prices, _notes(given, result))
    for note in summary["notes"]:
        say(f"note: {note}")
    if summary["unschedulable"]:
        warn("some pods could get no node, so the cost may be below the lower bound")
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        views.print_tables(summary, console())
    if html:
        views.write_page(summary, result, html)
        say(f"Wrote {html}")


def _notes(given: inputs.Inputs, result: engine.Result) -> list[str]:
    """Returns what the simulation has assumed or left out."""
    config, objects, catalog = given.manifests.config, given.manifests.objects, given.catalog
    has_spot = any(instance.offering.capacity_type == SPOT for instance in result.instances)
    groups = sorted({pod.group for pod in result.trace.pods}.difference(result.matched_groups))
    unmatched = ", ".join(groups[:_MAX_NAMED_GROUPS])
    if len(groups) > _MAX_NAMED_GROUPS:
        unmatched += f" and {len(groups) - _MAX_NAMED_GROUPS} more"

    notes = []
    if catalog.has_formula_prices:
        notes.append("prices are illustrative, from a formula; give real ones with --catalog")
    elif has_spot and not catalog.spot:
        notes.append("the catalogue has no spot_usd_per_hour, so spot nodes are billed at on-demand prices")
    if has_spot:
        notes.append("no spot node is interrupted")
    if groups and objects.workloads:
        notes.append(f"no workload in the paths is named as these groups, so they have no constraints: {unmatched}")
    if result.unfinished_jobs:
        notes.append(f"{result.unfinished_jobs} Job(s) had not finished by the trace's end, and the rest is not billed")
    if config.cluster.steered_namespaces and result.namespaces.isdisjoint(config.cluster.steered_namespaces):
        namespaces = ", ".join(sorted(result.namespaces))
        notes.append(f"steerScaleIn changes nothing, as it names none of the pods' namespaces: {namespaces}")
    return notes + _left_out(given)


def _left_out(given: inputs.Inputs) -> list[str]:
    """Returns a note for each thing in the manifests that the simulation does not model."""
    config, objects = given.manifests.config, given.manifests.objects
    notes = []
    if objects.nodes:
        notes.append("the Nodes in the paths are left out, as the cluster starts empty")
    if objects.storage.claims:
        notes.append("volumes are left out, so no pod is tied to a zone by one")
    if config.cluster.surge.namespaces:
        notes.append("surge is left out, so each pod is evicted before its successor starts")
    if config.cluster.commitments:
        notes.append("commitments steer the plans, but every node is billed at its list price")
    if any(node_class.reservations for node_class in config.classes.values()):
        notes.append("no capacity reservation is used")
    return notes
