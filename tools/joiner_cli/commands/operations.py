"""The commands that operate a deployed Joiner, or a sandbox: pause, resume, explain, status and replay."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from joiner.model.clock import rfc3339
from joiner.model.k8s.quantities import parse_duration
from joiner.model.records import pauses
from joiner_cli import inputs
from joiner_cli.commands.errors import reporting_errors
from joiner_cli.commands.options import ClusterOption, Output, OutputOption, RegionOption
from joiner_cli.output import console, say, show, warn

if TYPE_CHECKING:
    from joiner_cli.deployed import Deployed

commands = typer.Typer()

_WATCH_SECONDS = 5
_MAX_DURATION_SECONDS = 366 * 24 * 3600


@commands.command()
def pause(
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Pause this pool alone.")] = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="End by itself after this long, as in 2h or 30m.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop every write: launches and spot drains too.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Stop voluntary disruption, and call off its drains. Launches and interruptions go on."""
    from joiner_cli import pause

    _reject_all_with_pool(everything, pool)
    seconds = None if duration is None else _parse_seconds(duration, "--for")
    with _deployed(cluster, region) as joiner:
        active = pause.pause(joiner, pool, everything, seconds, warn)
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
    lifted = [scope for scope in change.before if scope not in change.after]
    _print_pauses(joiner, change.after, lifted, output)


@commands.command()
def explain(
    name: Annotated[str, typer.Argument(metavar="POD|NODE", help="A pending pod, a node, or a node's instance id.")],
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="The pod's. Default: any.")] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Say why a pod waits, or why a node stays or goes."""
    from joiner_cli import explain

    with _deployed(cluster, region) as joiner:
        report = explain.explain(joiner, name, namespace)
    show(json.dumps(report, indent=2) if output is Output.JSON else explain.as_text(report))


@commands.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again as it changes, until Ctrl-C.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Show pools, nodes and cost."""
    from joiner_cli import status

    screen = console()
    last_shown = None
    with _deployed(cluster, region) as joiner, contextlib.suppress(KeyboardInterrupt):
        while last_shown is None or watch:
            report = status.status(joiner)
            # A node's timestamp can differ on every read, which is no reason to print the report again.
            comparable = report | {"nodes": [node | {"at": ""} for node in report["nodes"]]}
            if comparable != last_shown:
                last_shown = comparable
                _print_status(report, screen, output, watch)
            joiner.clock.sleep(_WATCH_SECONDS if watch else 0)


@commands.command()
def replay(
    since: Annotated[
        str, typer.Option(metavar="DURATION", help="How far back, in hours or minutes, as in 168h.")
    ] = "24h",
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


def _print_status(report: dict[str, Any], screen: Console, output: Output, watch: bool) -> None:
    """Prints a status report. When watching, JSON is one report a line, and tables replace the screen."""
    from joiner_cli import status

    if output is Output.JSON:
        print(json.dumps(report, indent=None if watch else 2), flush=True)
        return
    if watch:
        screen.clear()
    screen.print(status.render(report))


def _print_pauses(joiner: "Deployed", active: dict[str, float | None], lifted: list[str], output: Output) -> None:
    """Prints the pauses in force and, except in JSON, the scopes that have just been resumed."""
    cluster = joiner.settings.cluster
    if output is Output.JSON:
        rows = [{"scope": scope, "until": until and rfc3339(until)} for scope, until in active.items()]
        print(json.dumps({"cluster": cluster, "pauses": rows}, indent=2))
        return
    lines = [f"{pauses.describe_scope(scope)} is resumed" for scope in lifted]
    lines += [pauses.describe(scope, until) for scope, until in active.items()]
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
