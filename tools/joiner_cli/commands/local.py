"""The commands that run Joiner on this machine, against a local cluster and a mock AWS: sandbox and demo."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from joiner_cli import inputs
from joiner_cli.commands.errors import reporting_errors
from joiner_cli.commands.options import PATH_HELP
from joiner_cli.output import console, say
from joiner_local.conda import SetupError

commands = typer.Typer()

_DEMO_PAGE = Path("demo-savings.html")


@commands.command()
def sandbox(paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help=PATH_HELP)] = None) -> None:
    """Keep a local cluster and a mock AWS up with these pools, to drive with kubectl. Ctrl-C ends it."""
    from joiner_sandbox import samples

    paths = paths or [str(samples.POOLS)]
    manifests = inputs.read(paths, cluster_name="sandbox").manifests
    with _isolated_from_aws() as user_variables:
        from joiner_cli import sandbox_session

        sandbox_session.run(paths, manifests, user_variables)


@commands.command()
def demo(html: Annotated[Path, typer.Option(metavar="FILE", help="Where its savings page goes.")] = _DEMO_PAGE) -> None:
    """Run the whole loop in the sandbox, narrated."""
    from joiner_cli.page_path import check_page_path

    with reporting_errors():
        check_page_path(html, [])
    with _isolated_from_aws():
        from joiner_cli import demo

        demo.run(console(), html)


@contextlib.contextmanager
def _isolated_from_aws() -> Iterator[list[str]]:
    """Hides the user's AWS environment variables, and yields their names. Reports a sandbox that cannot be set up.

    Import the sandbox only inside this block, because even importing moto reads those variables.
    """
    from joiner_sandbox import environment

    user_variables = environment.overriding_names()
    try:
        with environment.isolated():
            yield user_variables
    except SetupError as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None
