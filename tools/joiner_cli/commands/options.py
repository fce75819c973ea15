"""The arguments and options that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer


class Output(StrEnum):
    """The values of `--output`."""

    TABLE = "table"
    JSON = "json"


PATH_HELP = "Files, folders or - for standard input, in YAML or JSON."

Paths = Annotated[list[str], typer.Argument(metavar="PATH...", help=PATH_HELP)]
OutputOption = Annotated[Output, typer.Option("--output", "-o", help="The form of the result.")]
CatalogOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A CSV of instance types and prices. Without it, prices are illustrative."),
]
ClusterOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The EKS cluster. Default: the only one that has Joiner.")
]
RegionOption = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the AWS configuration's.")]
KubeconfigOption = Annotated[str | None, typer.Option(metavar="FILE", help="Default: kubectl's.")]
ContextOption = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the current one.")]
