"""Where commands print. Results go to standard output, and everything else goes to standard error."""

import sys

from rich.console import Console

_PIPED_WIDTH = 160  # rich's default of 80 columns would fold the tables


def say(message: str) -> None:
    """Prints progress, a note or an error to standard error."""
    print(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def console() -> Console:
    """Returns a console that prints results to standard output."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
