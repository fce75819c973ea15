"""The `joiner` command. Each command imports what it needs, so that `--help` is quick."""

import contextlib
import importlib.metadata
import json
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from joiner.manifests.findings import Severity
from joiner_cli import inputs, migrating, operating, setting_up
from joiner_cli.inputs import CatalogOption
from joiner_cli.output import Output, OutputOption, console, say
from joiner_local.conda import SetupError

app = typer.Typer(
    help="A node autoscaler for Amazon EKS that reads Karpenter's manifests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(migrating.commands)
app.add_typer(setting_up.commands)
app.add_typer(operating.commands)


_PATH_HELP = "Files, folders or - for standard input, in YAML or JSON."
Paths = Annotated[list[str], typer.Argument(metavar="PATH...", help=_PATH_HELP)]
_PLANNING_SECONDS = 60
_DEFAULT_ZONES = "us-east-1a,us-east-1b,us-east-1c"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"joiner {importlib.metadata.version('eks-joiner')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def plan(
    paths: Paths,
    catalog: CatalogOption = None,
    zones: Annotated[str, typer.Option(help="The zones that have a subnet, separated by commas.")] = _DEFAULT_ZONES,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Plan as of this RFC 3339 time. Default: now.")] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Say what Joiner would do, and why. Changes nothing."""
    from joiner.model.ec2.catalog import SPOT
    from joiner.planning import planner
    from joiner_cli import offline, plan_report

    zone_names, now = _zones(zones), _moment(at)
    manifests, offers = inputs.read(paths, catalog, zone_names)
    if (region := manifests.config.cluster.region) and region != zone_names[0][:-1]:
        say(f"warning: the Cluster is in {region}, and this plan is for {zone_names[0][:-1]}; set --zones")
    snapshot = offline.snapshot(manifests, offers, zone_names, now)
    started = time.perf_counter()
    result = planner.plan(snapshot, is_expired=lambda: time.perf_counter() > started + _PLANNING_SECONDS)
    if result.cut_short:
        say(f"warning: the search was cut short after {_PLANNING_SECONDS} s, so a cheaper plan may exist")
    report = plan_report.as_json(snapshot, result, time.perf_counter() - started)
    for warning in result.warnings:
        say(f"warning: {warning}")
    if any(each.reservations for each in snapshot.classes.values()):
        say("note: only the account knows which reservations have free slots, so this plan uses none")
    if offers.illustrative:
        say("note: prices are illustrative, from a formula; give real ones with --catalog")
    elif not offers.spot and any(node.offerings[0].capacity_type == SPOT for node in result.launch):
        say(f"note: {catalog} has no spot_usd_per_hour, so spot nodes are shown at on-demand prices")
    for claim in snapshot.state.claims:
        if not (claim.offering and claim.offering.price):
            say(f"warning: the catalogue has no price for the type of node {claim.node}, so it counts as $0")
    if output is Output.JSON:
        print(json.dumps(report, indent=2))
    else:
        plan_report.print_tables(report, console())


@app.command()
def validate(
    paths: Paths,
    strict: Annotated[bool, typer.Option("--strict", help="Treat warnings as errors.")] = False,
    catalog: CatalogOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Check manifests, and report every fault."""
    summary = ""
    try:
        manifests = inputs.read(paths, catalog)[0]
    except inputs.RefusalError as refusal:
        findings = refusal.findings
    else:
        findings, config = manifests.findings, manifests.config
        classes = sum(document["kind"] == "EC2NodeClass" for document in manifests.as_v1)
        summary = f"{_counted(len(config.pools), 'pool')}, {_counted(classes, 'node class')}, "
    errors, warnings = findings.count(Severity.ERROR), findings.count(Severity.WARNING)
    valid = not errors and not (strict and warnings)
    verdict = "Valid" if valid else "Not valid"
    if output is Output.JSON:
        listed = [
            {
                "severity": each.severity,
                "file": each.place.file,
                "line": each.place.line,
                "field": each.place.field,
                "message": each.message,
            }
            for each in findings
        ]
        print(json.dumps({"valid": valid, "findings": listed}, indent=2))
    else:
        print(f"{verdict}: {summary}{_counted(errors, 'error')}, {_counted(warnings, 'warning')}.")
    raise typer.Exit(0 if valid else 1)


@app.command()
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
    documents = inputs.read(paths, None)[0].as_v1
    if output == "json":
        print(json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}, indent=2))
    else:
        print(yaml_writer.dump(documents), end="")


@app.command()
def sandbox(paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help=_PATH_HELP)] = None) -> None:
    """Keep a local cluster and a mock AWS up with these pools, to drive with kubectl. Ctrl-C ends it."""
    from joiner_sandbox import samples

    manifests = inputs.read(paths or [str(samples.POOLS)], None, cluster_name="sandbox")[0]
    with _away_from_aws() as overriding:
        from joiner_cli import sandbox_session

        sandbox_session.run(manifests, overriding)


@app.command()
def demo(
    html: Annotated[Path, typer.Option(metavar="FILE", help="Where its savings page goes.")] = Path(
        "demo-savings.html"
    ),
) -> None:
    """Run the whole loop in the sandbox, narrated."""
    with _away_from_aws():
        from joiner_cli import demo as story

        story.run(console(), html)


@contextlib.contextmanager
def _away_from_aws() -> Iterator[list[str]]:
    """Yields the names of the caller's AWS variables. Even importing moto would read them."""
    from joiner_sandbox import environment

    overriding = environment.overriding_names()
    try:
        with environment.isolated():
            yield overriding
    except SetupError as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None


def _zones(text: str) -> list[str]:
    zones = list(dict.fromkeys(zone.strip() for zone in text.split(",") if zone.strip()))
    if not zones or not all(re.fullmatch(r"[a-z]{2,4}(?:-[a-z]+)+-[0-9]+[a-z]", zone) for zone in zones):
        raise typer.BadParameter("write zone names, as in us-west-2a,us-west-2b", param_hint="--zones")
    if len({zone[:-1] for zone in zones}) > 1:
        raise typer.BadParameter("a cluster's zones are all in one region", param_hint="--zones")
    return zones


def _moment(text: str | None) -> float:
    if text is None:
        return time.time()
    with contextlib.suppress(ValueError):
        if (moment := datetime.fromisoformat(text.upper())).tzinfo and 1980 < moment.year < 9000:
            return moment.timestamp()
    raise typer.BadParameter("write an RFC 3339 time with its offset, as in 2026-03-01T14:00:00Z", param_hint="--at")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
