"""Reads the manifests and the catalogue that a command is given, and prints what is wrong with them."""

import sys
from typing import TYPE_CHECKING, NamedTuple

import typer

from joiner.manifests.findings import Findings, InvalidInputError
from joiner_cli.output import say, warn

if TYPE_CHECKING:
    from joiner.manifests.reader import Manifests
    from joiner.model.ec2.catalog import Catalog


UNNAMED_CLUSTER = "example"  # the name of a cluster that has no Cluster document


class Inputs(NamedTuple):
    manifests: "Manifests"
    catalog: "Catalog"
    zones: list[str]  # those in which the catalogue offers its types


class InvalidInputExit(typer.Exit):
    """Ends the command with status 1. The findings have already been printed."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(1)
        self.findings = findings


def read(
    paths: list[str], catalog_path: str | None = None, cluster_name: str = UNNAMED_CLUSTER, only_plans: bool = False
) -> Inputs:
    """Returns the manifests and the catalogue, and prints any warnings. Raises InvalidInputExit on an error.

    With `only_plans`, what would only stop a deploy is no error.
    """
    # Imported here so that `--help` is quick.
    from joiner.manifests import reader
    from joiner_cli import catalog_file
    from joiner_local import bundled_types

    try:
        catalog = catalog_file.read(catalog_path, bundled_types.DEFAULT_ZONES)
        # A pool may name real instance types that the catalogue file happens to lack.
        instance_types = bundled_types.types() | catalog.types
        manifests = reader.read(paths, instance_types, sys.stdin.buffer, cluster_name, only_plans=only_plans)
    except InvalidInputError as error:
        say(str(error))
        raise InvalidInputExit(error.findings) from None
    for finding in manifests.findings:
        say(str(finding))
    return Inputs(manifests, catalog, list(bundled_types.DEFAULT_ZONES))


def read_for_plan(paths: list[str], catalog_path: str | None, zones_option: str | None) -> Inputs:
    """Does as `read` does, for a plan in the zones of `--zones` or else in those that the input implies."""
    from msgspec.structs import replace

    from joiner_cli import zones

    given_zones = None if zones_option is None else zones.parse(zones_option)
    manifests, catalog, default_zones = read(paths, catalog_path, only_plans=True)
    chosen = given_zones or zones.implied_by(manifests)
    if mismatch := zones.mismatch(manifests, chosen):
        warn(mismatch)
    if chosen != default_zones:
        types = {name: replace(kind, zones=tuple(chosen)) for name, kind in catalog.types.items()}
        spot = {name: dict.fromkeys(chosen, prices[default_zones[0]]) for name, prices in catalog.spot.items()}
        catalog = replace(catalog, types=types, spot=spot)
    return Inputs(manifests, catalog, chosen)
