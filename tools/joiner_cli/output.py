"""Results go to standard output, in the form asked for. Everything else goes to standard error."""

import sys
from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


OutputOption = Annotated[Output, typer.Option("--output", "-o", help="The form of the result.")]


def say(message: str) -> None:
    print(message, file=sys.stderr)


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 160)
