"""The commands that act on a deployed cluster, or on a sandbox."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from joiner.model.clock import rfc3339
from joiner.model.k8s.quantities import parse_duration
from joiner.model.records import pauses
from joiner_cli import inputs
from joiner_cli.output import Output, OutputOption, console, say

if TYPE_CHECKING:
    from joiner_cli.deployed import Deployed

commands = typer.Typer()

ClusterOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The EKS cluster. Default: the only one that has Joiner.")
]
RegionOption = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the AWS configuration's.")]
_WATCH_SECONDS = 5
_LONGEST_SECONDS = 366 * 24 * 3600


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

    if everything and pool is not None:
        raise typer.BadParameter("it applies to the whole cluster; leave out --pool", param_hint="--all")
    seconds = None if duration is None else _seconds(duration, "--for")
    with _deployed(cluster, region) as joiner:
        pauses = pause.pause(joiner, pool, everything, seconds, _warn)
    _print_pauses(joiner, pauses, [], output)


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

    if everything and pool is not None:
        raise typer.BadParameter("it applies to the whole cluster; leave out --pool", param_hint="--all")
    with _deployed(cluster, region) as joiner:
        before, after = pause.resume(joiner, pool, _warn)
    _print_pauses(joiner, after, [scope for scope in before if scope not in after], output)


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
    print(json.dumps(report, indent=2) if output is Output.JSON else explain.in_words(report))


@commands.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again as it changes, until Ctrl-C.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Show pools, nodes and cost."""
    from joiner_cli import status as view

    screen, shown = console(), None
    with _deployed(cluster, region) as joiner, contextlib.suppress(KeyboardInterrupt):
        while shown is None or watch:
            report = view.status(joiner)
            if (gist := report | {"nodes": [each | {"at": ""} for each in report["nodes"]]}) != shown:
                shown = gist
                if output is Output.JSON:
                    print(json.dumps(report, indent=None if watch else 2), flush=True)
                else:
                    if watch:
                        screen.clear()
                    screen.print(view.rendered(report))
            joiner.clock.sleep(_WATCH_SECONDS * watch)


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

    seconds, changed = _seconds(since, "--since"), inputs.read([config], None)[0].config if config else None
    with _deployed(cluster, region) as joiner:
        report = replay.replay(joiner, seconds, changed, say)
    if output is Output.JSON:
        print(json.dumps(report, indent=2))
    else:
        replay.print_report(report, console())


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    from joiner.aws.clients import AwsError
    from joiner.kube.transport import KubeError
    from joiner.state.bucket import ConfigError
    from joiner_cli.deployed import CommandError

    try:
        yield
    except (CommandError, AwsError, ConfigError, KubeError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None


@contextlib.contextmanager
def _deployed(cluster: str | None, region: str | None) -> Iterator["Deployed"]:
    from joiner_cli import deployed

    with reporting_errors():
        yield deployed.find(cluster, region)


def _print_pauses(joiner: "Deployed", active: dict[str, float | None], lifted: list[str], output: Output) -> None:
    name = joiner.settings.cluster
    if output is Output.JSON:
        listed = [{"scope": scope, "until": until and rfc3339(until)} for scope, until in active.items()]
        print(json.dumps({"cluster": name, "pauses": listed}, indent=2))
        return
    lines = [f"{pauses.subject(scope)} is resumed" for scope in lifted]
    lines += [pauses.describe(scope, until) for scope, until in active.items()]
    print("\n".join(f"{name}: {line}" for line in lines or ["nothing is paused"]))


def _seconds(text: str, option: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise typer.BadParameter("give more than 0s and up to a year, or leave it out", param_hint=option)
    return seconds


def _warn(message: str) -> None:
    say(f"warning: {message}")
