"""Reads the manifests and the catalogue that a command is given, and prints what is wrong with them."""

import sys
from typing import TYPE_CHECKING, NamedTuple

import typer

from joiner.manifests.findings import Findings, InvalidInputError
from joiner_cli.output import say

if TYPE_CHECKING:
    from joiner.manifests.reader import Manifests
    from joiner.model.ec2.catalog import Catalog


class Inputs(NamedTuple):
    manifests: "Manifests"
    catalog: "Catalog"


class InvalidInputExit(typer.Exit):
    """Ends the command with status 1. The findings have already been printed."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(1)
        self.findings = findings


def read(
    paths: list[str], catalog_path: str | None = None, zones: list[str] | None = None, cluster_name: str = "example"
) -> Inputs:
    """Returns the manifests and the catalogue, and prints any warnings. Raises InvalidInputExit on an error."""
    # Imported here so that `--help` is quick.
    from joiner.manifests import reader
    from joiner_cli import catalog_file
    from joiner_local import bundled_types

    try:
        catalog = catalog_file.read(catalog_path, zones or bundled_types.DEFAULT_ZONES)
        # A pool may name real instance types that the catalogue file happens to lack.
        instance_types = bundled_types.types() | catalog.types
        manifests = reader.read(paths, instance_types, sys.stdin.buffer, cluster_name)
    except InvalidInputError as error:
        say(str(error))
        raise InvalidInputExit(error.findings) from None
    for finding in manifests.findings:
        say(str(finding))
    return Inputs(manifests, catalog)
