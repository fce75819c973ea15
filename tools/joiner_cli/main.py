"""The `joiner` command. Its subcommands are declared in `commands/`."""

import importlib.metadata
from typing import Annotated

import typer

from joiner_cli.commands import local, manifests, migration, operations, setup

app = typer.Typer(
    help="A node autoscaler for Amazon EKS that reads Karpenter's manifests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# `--help` lists the commands in this order.
app.add_typer(manifests.commands)
app.add_typer(local.commands)
app.add_typer(migration.commands)
app.add_typer(setup.commands)
app.add_typer(operations.commands)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"joiner {importlib.metadata.version('eks-joiner')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
