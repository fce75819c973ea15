"""Shows expected errors to the user as a message, not as a traceback."""

import contextlib
from collections.abc import Iterator

import typer

from joiner.manifests.findings import InvalidInputError
from joiner_cli.output import say


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Prints an error from a command, its input, AWS, Kubernetes or the configuration, and exits with status 1."""
    from joiner.aws.clients import AwsError
    from joiner.kube.transport import KubeError
    from joiner.state.bucket import ConfigError
    from joiner_cli.deployed import CommandError

    try:
        yield
    except (CommandError, AwsError, ConfigError, KubeError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None
    except InvalidInputError as error:
        say(str(error))
        raise typer.Exit(1) from None
