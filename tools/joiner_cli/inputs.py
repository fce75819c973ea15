"""Reading the manifests that a command is given, and reporting what is wrong with them."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from joiner.manifests.findings import Findings, InvalidInputError
from joiner_cli.output import say

if TYPE_CHECKING:
    from joiner.manifests.reader import Manifests
    from joiner.model.ec2.catalog import Catalog

CatalogOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A CSV of instance types and prices. Without it, prices are illustrative."),
]


class RefusalError(typer.Exit):
    def __init__(self, findings: Findings) -> None:
        super().__init__(1)
        self.findings = findings


def read(
    paths: list[str], catalog: str | None, zones: list[str] | None = None, cluster_name: str = "example"
) -> tuple["Manifests", "Catalog"]:
    from joiner.manifests import reader
    from joiner_cli import catalog_file
    from joiner_local import bundled_types

    try:
        offers = catalog_file.read(catalog, zones or bundled_types.DEFAULT_ZONES)
        # A pool is not at fault for naming real types that one catalogue file happens to lack.
        manifests = reader.read(paths, bundled_types.types() | offers.types, sys.stdin.buffer, cluster_name)
    except InvalidInputError as error:
        say(str(error))
        raise RefusalError(error.findings) from None
    for finding in manifests.findings:
        say(str(finding))
    return manifests, offers
