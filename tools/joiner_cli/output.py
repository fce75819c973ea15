"""Where commands print. Results go to standard output, and everything else goes to standard error."""

import re
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

_PIPED_WIDTH = 160  # rich's default of 80 columns would fold the tables
# Control characters but the tab and the newline, the marks that reorder text, and surrogates, which have no encoding.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns the text with control characters written as escapes. A name in a file could else steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


class _PrintableConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def show(text: str) -> None:
    """Prints a result to standard output, as plain text."""
    print(printable(text))


def say(message: str) -> None:
    """Prints progress, a note or an error to standard error."""
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def console() -> Console:
    """Returns a console that prints results to standard output."""
    return _PrintableConsole(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
