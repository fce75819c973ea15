"""The commands for migrating from another autoscaler: savings, catalog, adopt and crds."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from joiner_cli.commands.errors import reporting_errors
from joiner_cli.commands.options import (
    CatalogOption,
    ClusterOption,
    ContextOption,
    KubeconfigOption,
    Output,
    OutputOption,
    RegionOption,
)
from joiner_cli.output import console, say

commands = typer.Typer()


@commands.command()
def savings(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...", help="What kubectl get printed, pools to try, or both. - is standard input."
        ),
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    catalog: CatalogOption = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with charts.")] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Say what any EKS cluster costs, and what it would with Joiner. It only reads, and needs nothing deployed."""
    from joiner_cli.page_path import check_page_path
    from joiner_cli.savings import command, reading, views

    with reporting_errors():
        if html:
            check_page_path(html, [*(paths or []), catalog, kubeconfig])
        report = command.savings(paths or [], reading.KubeconfigOptions(kubeconfig, context), catalog, time.time())
        for note in report["notes"]:
            say(f"note: {note}")
        if output is Output.JSON:
            print(json.dumps(report, indent=2))
        else:
            views.print_tables(report, console())
        if html:
            views.write_page(report, html)
            say(f"Wrote {html}")


@commands.command()
def catalog(region: RegionOption = None) -> None:
    """Print a region's instance types and prices as CSV, for --catalog."""
    from joiner.aws import instance_types, prices
    from joiner.model.ec2.catalog import Catalog
    from joiner_cli import catalog_file, deployed

    with reporting_errors():
        aws = deployed.connect(region)
        say(f"Reading the types and prices of {aws.region}")
        fetched = Catalog(instance_types.fetch(aws), prices.on_demand(aws), prices.spot(aws, time.time()))
        if not fetched.types.keys() & fetched.on_demand.keys():
            raise deployed.CommandError(f"AWS's Pricing API has no price for any type of {aws.region}")
    print(catalog_file.as_csv(fetched), end="")


@commands.command()
def adopt(
    pool: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this pool; it can be repeated. Default: the active ones."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it would do, and what is in the way.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Take over Karpenter's running nodes, with no pod restarted. If it is cut short, run it again."""
    from joiner_cli import deployed
    from joiner_cli.adoption import command

    with reporting_errors():
        report = command.adopt(deployed.find(cluster, region), pool or [], dry_run, say)
    if output is Output.JSON:
        print(json.dumps(report, indent=2))
    else:
        command.print_report(report, console())
    for refusal in report["refusals"]:
        say(f"error: {refusal}")
    raise typer.Exit(0 if command.is_complete(report) else 1)


@commands.command()
def crds() -> None:
    """Print the definitions of NodePool and EC2NodeClass, for livePools with `rbac: manual`."""
    from joiner.manifests.crds import as_yaml

    print(as_yaml(), end="")
