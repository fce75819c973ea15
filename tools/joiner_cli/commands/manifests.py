"""The commands that work on manifest files: plan, diff, simulate, validate and convert."""

import contextlib
import json
import time
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from joiner.manifests.findings import Severity
from joiner_cli import inputs
from joiner_cli.commands.errors import reporting_errors
from joiner_cli.commands.options import CatalogOption, ContextOption, KubeconfigOption, Output, OutputOption, Paths
from joiner_cli.output import console, say, show, warn

if TYPE_CHECKING:
    from joiner.model.plan import Plan
    from joiner.model.snapshot import Snapshot

commands = typer.Typer()

_PLANNING_SECONDS = 60
_ZonesOption = Annotated[
    str | None,
    typer.Option(help="The zones that have a subnet, separated by commas. Default: those that the input implies."),
]


class _DiffOutput(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"


@commands.command()
def plan(
    paths: Paths,
    catalog: CatalogOption = None,
    zones: _ZonesOption = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Plan as of this RFC 3339 time. Default: now.")] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Say what Joiner would do, and why. Changes nothing."""
    from joiner.planning import planner
    from joiner_cli import offline, plan_report

    now = _parse_time(at)
    given = inputs.read_for_plan(paths, catalog, zones)
    snapshot = offline.snapshot(given.manifests, given.catalog, given.zones, now)

    started = time.perf_counter()
    result = planner.plan(snapshot, is_expired=lambda: time.perf_counter() > started + _PLANNING_SECONDS)
    if result.cut_short:
        warn(f"the search was cut short after {_PLANNING_SECONDS} s, so a cheaper plan may exist")
    report = plan_report.as_json(snapshot, result, time.perf_counter() - started)

    _say_caveats(snapshot, result, catalog)
    if output is Output.JSON:
        print(json.dumps(report, indent=2))
    else:
        plan_report.print_tables(report, console())


@commands.command()
def diff(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The cluster's folder, or a file, before the change.")],
    head: Annotated[str, typer.Argument(metavar="HEAD", help="The same after the change.")],
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="What kubectl get printed. Default: the kubeconfig's cluster."),
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    catalog: CatalogOption = None,
    output: Annotated[_DiffOutput, typer.Option("--output", "-o", help="The form of the result.")] = _DiffOutput.TABLE,
) -> None:
    """Say which nodes a change of pools would replace, which pods would no longer fit, and what it would cost."""
    from joiner_cli.diff import command, views
    from joiner_cli.savings.reading import KubeconfigOptions

    if [base, head, *set(paths or [])].count("-") > 1:
        raise typer.BadParameter("standard input can be only one of BASE, HEAD and PATH")
    with reporting_errors():
        report = command.diff(base, head, paths or [], KubeconfigOptions(kubeconfig, context), catalog, time.time())
    if output is _DiffOutput.JSON:
        print(json.dumps(report, indent=2))
    elif output is _DiffOutput.MARKDOWN:
        print(views.as_markdown(report))
    else:
        views.print_tables(report, console())
        for note in report["notes"]:
            say(f"note: {note}")


@commands.command()
def simulate(
    paths: Paths,
    trace: Annotated[str, typer.Option(metavar="FILE", help="A CSV with each pod's arrival, departure and requests.")],
    catalog: CatalogOption = None,
    zones: _ZonesOption = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of charts.")] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Play a trace of pods against these pools, and give the cost, evictions and waiting."""
    from joiner_cli.simulation import command

    if trace == "-" and "-" in paths:
        raise typer.BadParameter("standard input can hold the trace or the manifests, not both", param_hint="--trace")
    with reporting_errors():
        command.run(paths, trace, catalog, zones, html, output is Output.JSON)


@commands.command()
def validate(
    paths: Paths,
    strict: Annotated[bool, typer.Option("--strict", help="Treat warnings as errors.")] = False,
    catalog: CatalogOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Check manifests, and report every fault."""
    summary = ""
    try:
        manifests = inputs.read(paths, catalog).manifests
    except inputs.InvalidInputExit as invalid:
        findings = invalid.findings
    else:
        findings = manifests.findings
        class_count = sum(document["kind"] == "EC2NodeClass" for document in manifests.as_v1)
        summary = f"{_counted(len(manifests.config.pools), 'pool')}, {_counted(class_count, 'node class')}, "
    errors = findings.count(Severity.ERROR)
    warnings = findings.count(Severity.WARNING)
    is_valid = not errors and not (strict and warnings)
    if output is Output.JSON:
        rows = [
            {
                "severity": finding.severity,
                "file": finding.place.file,
                "line": finding.place.line,
                "field": finding.place.field,
                "message": finding.message,
            }
            for finding in findings
        ]
        print(json.dumps({"valid": is_valid, "findings": rows}, indent=2))
    else:
        headline = "Valid" if is_valid else "Not valid"
        show(f"{headline}: {summary}{_counted(errors, 'error')}, {_counted(warnings, 'warning')}.")
    raise typer.Exit(0 if is_valid else 1)


@commands.command()
def convert(
    paths: Paths,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="yaml|json", help="The form of the result.")
    ] = "yaml",
) -> None:
    """Print manifests as Karpenter v1. Other objects pass through."""
    from joiner.manifests import yaml_writer

    if output not in ("yaml", "json"):
        raise typer.BadParameter("use yaml or json", param_hint="--output")
    documents = inputs.read(paths).manifests.as_v1
    if output == "json":
        print(json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}, indent=2))
    else:
        print(yaml_writer.dump(documents), end="")


def _say_caveats(snapshot: "Snapshot", result: "Plan", catalog_path: str | None) -> None:
    """Prints the plan's warnings, and the ways in which a plan from files may differ from a real one."""
    from joiner.model.ec2.catalog import SPOT

    for warning in result.warnings:
        warn(warning)
    if any(node_class.reservations for node_class in snapshot.classes.values()):
        say("note: only the account knows which reservations have free slots, so this plan uses none")
    if snapshot.state.claims:
        say("note: a plan cannot see that a node's AMI or Kubernetes version is outdated; joiner diff BASE HEAD can")
    if snapshot.catalog.has_formula_prices:
        say("note: prices are illustrative, from a formula; give real ones with --catalog")
    elif not snapshot.catalog.spot and any(node.offerings[0].capacity_type == SPOT for node in result.launch):
        say(f"note: {catalog_path} has no spot_usd_per_hour, so spot nodes are shown at on-demand prices")
    for claim in snapshot.state.claims:
        if not (claim.offering and claim.offering.price):
            warn(f"the catalogue has no price for the type of node {claim.node}, so it counts as $0")


def _parse_time(text: str | None) -> float:
    """Returns the value of `--at` as a Unix time, or the present if there is no value."""
    if text is None:
        return time.time()
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(text.upper())
        if moment.tzinfo and 1980 < moment.year < 9000:
            return moment.timestamp()
    raise typer.BadParameter("write an RFC 3339 time with its offset, as in 2026-03-01T14:00:00Z", param_hint="--at")


def _counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 pool" or "2 node classes"."""
    if count == 1:
        return f"{count} {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{ending}"
