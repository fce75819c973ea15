"""The commands that act on a deployed cluster, or on a sandbox."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from joiner.model import brake
from joiner.model.clock import rfc3339
from joiner.model.quantities import parse_duration
from joiner_cli.output import Output, OutputOption, say

if TYPE_CHECKING:
    from joiner_cli.deployed import Deployed

commands = typer.Typer()

ClusterOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The EKS cluster. Default: the only one that has Joiner.")
]
RegionOption = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the AWS configuration's.")]
_LONGEST_PAUSE_SECONDS = 366 * 24 * 3600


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
    from joiner_cli import braking

    if everything and pool is not None:
        raise typer.BadParameter("it applies to the whole cluster; leave out --pool", param_hint="--all")
    seconds = None if duration is None else _seconds(duration)
    with _deployed(cluster, region) as joiner:
        pauses = braking.pause(joiner, pool, everything, seconds, _warn)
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
    from joiner_cli import braking

    if everything and pool is not None:
        raise typer.BadParameter("it applies to the whole cluster; leave out --pool", param_hint="--all")
    with _deployed(cluster, region) as joiner:
        before, after = braking.resume(joiner, pool, _warn)
    _print_pauses(joiner, after, [scope for scope in before if scope not in after], output)


@commands.command()
def explain(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node's name, or its instance's id.")],
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Say why a node stays or goes."""
    from joiner_cli import explaining

    with _deployed(cluster, region) as joiner:
        report = explaining.explain(joiner, node.removeprefix("node/"))
    print(json.dumps(report, indent=2) if output is Output.JSON else explaining.in_words(report))


@contextlib.contextmanager
def _deployed(cluster: str | None, region: str | None) -> Iterator["Deployed"]:
    from joiner.aws.clients import AwsError
    from joiner_cli import deployed

    try:
        yield deployed.find(cluster, region)
    except (deployed.CommandError, AwsError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None


def _print_pauses(joiner: "Deployed", pauses: dict[str, float | None], lifted: list[str], output: Output) -> None:
    name = joiner.settings.cluster
    if output is Output.JSON:
        listed = [{"scope": scope, "until": until and rfc3339(until)} for scope, until in pauses.items()]
        print(json.dumps({"cluster": name, "pauses": listed}, indent=2))
        return
    lines = [f"{brake.subject(scope)} is resumed" for scope in lifted]
    lines += [brake.describe(scope, until) for scope, until in pauses.items()]
    print("\n".join(f"{name}: {line}" for line in lines or ["nothing is paused"]))


def _seconds(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--for") from None
    if not 0 < seconds <= _LONGEST_PAUSE_SECONDS:
        raise typer.BadParameter("give more than 0s and up to a year, or leave it out", param_hint="--for")
    return seconds


def _warn(message: str) -> None:
    say(f"warning: {message}")
