"""The commands that operate a deployed Joiner, or a sandbox: pause, resume, explain, status, history and replay."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console, RenderableType

from joiner.model.k8s.quantities import parse_duration
from joiner.model.records import pauses
from joiner_cli import inputs
from joiner_cli.commands.errors import reporting_errors
from joiner_cli.commands.options import ClusterOption, Output, OutputOption, RegionOption
from joiner_cli.output import console, printable, say, show, warn

if TYPE_CHECKING:
    from joiner_cli.deployed import Deployed

commands = typer.Typer()

_WATCH_SECONDS = 5
_MAX_REASON_LENGTH = 200
_MAX_DURATION_SECONDS = 366 * 24 * 3600


@commands.command()
def pause(
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Pause this pool alone.")] = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="End by itself after this long, as in 2h or 30m.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop every write: launches and spot drains too.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for whoever finds it paused.")] = "",
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Stop voluntary disruption, and call off its drains. Launches and interruptions go on."""
    from joiner_cli import pause

    _reject_all_with_pool(everything, pool)
    seconds = None if duration is None else _parse_seconds(duration, "--for")
    if len(reason) > _MAX_REASON_LENGTH:
        raise typer.BadParameter(f"write at most {_MAX_REASON_LENGTH} characters", param_hint="--reason")
    with _deployed(cluster, region) as joiner:
        active = pause.pause(joiner, pool, everything, seconds, printable(" ".join(reason.split())), warn)
    _print_pauses(joiner, active, [], output)


@commands.command()
def resume(
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Lift this pool's pause alone.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Lift every pause, which is the default.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Lift every pause, or one pool's."""
    from joiner_cli import pause

    _reject_all_with_pool(everything, pool)
    with _deployed(cluster, region) as joiner:
        change = pause.resume(joiner, pool, warn)
    lifted = [scope for scope in change.before.scopes if scope not in change.after.scopes]
    _print_pauses(joiner, change.after, lifted, output)


@commands.command()
def explain(
    name: Annotated[str, typer.Argument(metavar="POD|NODE", help="A pod, a node, or a node's instance id.")],
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="The pod's. Default: any.")] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Say why a pod waits or was evicted, or why a node stays, goes or has gone."""
    from joiner_cli import explain

    with _deployed(cluster, region) as joiner:
        report = explain.explain(joiner, name, namespace)
    show(json.dumps(report, indent=2) if output is Output.JSON else explain.as_text(report))


@commands.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again as it changes, until Ctrl-C.")] = False,
    all_clusters: Annotated[bool, typer.Option("--all-clusters", help="Cover every cluster of the region.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Show pools, nodes, cost and roll-outs."""
    from joiner_cli import deployed, status

    if all_clusters and cluster is not None:
        raise typer.BadParameter("it covers every cluster; leave out --cluster", param_hint="--all-clusters")
    screen = console()
    report: dict[str, Any] = {}
    with reporting_errors(), contextlib.suppress(KeyboardInterrupt):
        if all_clusters:
            read, render = partial(status.region_status, deployed.connect(region)), status.render_region
        else:
            read, render = partial(status.status, deployed.find(cluster, region)), status.render
        while not report or watch:
            last_shown, report = report, read()
            if status.without_read_times(report) != status.without_read_times(last_shown):
                _print_status(report, render, screen, output, watch)
            deployed.SystemClock().sleep(_WATCH_SECONDS if watch else 0)
    raise typer.Exit(1 if report.get("errors") else 0)


@commands.command()
def history(
    name: Annotated[
        str | None, typer.Argument(metavar="[NODE|POD]", help="Only this node, instance id or pod.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How far back, as in 7d. Default: 24h, or 30d for a node or a pod."),
    ] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Only this pool.")] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """List every launch, interruption, removal and called-off move, with its reason, cost and pods."""
    from joiner_cli import history

    default = "24h" if name is None else "30d"
    seconds = _parse_seconds(default if since is None else since, "--since")
    with _deployed(cluster, region) as joiner:
        report = history.history(joiner, seconds, name, pool)
    if output is Output.JSON:
        print(json.dumps(report, indent=2))
    else:
        history.print_report(report, console())


@commands.command()
def replay(
    since: Annotated[str, typer.Option(metavar="DURATION", help="How far back, as in 7d or 90m.")] = "24h",
    config: Annotated[
        str | None, typer.Option(metavar="PATH", help="Changed pools, to see what they would have decided.")
    ] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Replay the archive, and show each past decision beside today's. Nothing that is replayed acts."""
    from joiner_cli import replay

    seconds = _parse_seconds(since, "--since")
    changed_config = inputs.read([config]).manifests.config if config else None
    with _deployed(cluster, region) as joiner:
        report = replay.replay(joiner, seconds, changed_config, say)
    if output is Output.JSON:
        print(json.dumps(report, indent=2))
    else:
        replay.print_report(report, console())


@contextlib.contextmanager
def _deployed(cluster: str | None, region: str | None) -> Iterator["Deployed"]:
    """Yields the deployed Joiner, and reports any expected error that the block raises."""
    from joiner_cli import deployed

    with reporting_errors():
        yield deployed.find(cluster, region)


def _print_status(
    report: dict[str, Any],
    render: Callable[[dict[str, Any]], RenderableType],
    screen: Console,
    output: Output,
    watch: bool,
) -> None:
    """Prints a status report. When watching, JSON is one report a line, and tables replace the screen."""
    if output is Output.JSON:
        print(json.dumps(report, indent=None if watch else 2), flush=True)
        return
    if watch:
        screen.clear()
    screen.print(render(report))


def _print_pauses(joiner: "Deployed", active: pauses.Pauses, lifted: list[str], output: Output) -> None:
    """Prints the pauses in force and, except in JSON, the scopes that have just been resumed."""
    from joiner_cli.pause import pauses_json

    cluster = joiner.settings.cluster
    if output is Output.JSON:
        print(json.dumps({"cluster": cluster, "pauses": pauses_json(active, joiner.clock.now())}, indent=2))
        return
    lines = [f"{pauses.describe_scope(scope)} is resumed" for scope in lifted]
    lines += map(active.describe, active.scopes)
    show("\n".join(f"{cluster}: {line}" for line in lines or ["nothing is paused"]))


def _parse_seconds(text: str, option: str) -> float:
    """Returns a duration such as "2h" in seconds. `option` is the flag to name in an error."""
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
    if not 0 < seconds <= _MAX_DURATION_SECONDS:
        raise typer.BadParameter("give more than 0s and up to a year, or leave it out", param_hint=option)
    return seconds


def _reject_all_with_pool(everything: bool, pool: str | None) -> None:
    if everything and pool is not None:
        raise typer.BadParameter("it applies to the whole cluster; leave out --pool", param_hint="--all")
