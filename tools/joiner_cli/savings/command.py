"""`joiner savings`: finds the cluster's objects and pools, and reports on them."""

import io
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from joiner.kube import addons
from joiner.manifests import reader
from joiner.manifests.findings import Finding, InvalidInputError, Severity
from joiner.manifests.objects import Objects
from joiner.model.config.cluster import Config
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner_cli import catalog_file
from joiner_cli.deployed import CommandError
from joiner_cli.output import say
from joiner_cli.savings import cluster_snapshot, reading, report, sources
from joiner_cli.savings.report import Json


def savings(paths: list[str], options: reading.KubeconfigOptions, catalog_path: str | None, now: float) -> Json:
    """Returns the savings report. Raises InvalidInputError or CommandError.

    Pools come from the manifests among `paths` if those have any, and otherwise from the dump or the cluster.
    """
    types = reading.known_types(catalog_path)
    config, warnings, objects, name, notes, contents = reading.read(paths, options, types)
    is_named = config.cluster.name != reading.UNNAMED
    if contents:
        if contents.manifests and not config.pools:
            cluster_config = _parse_cluster_pools(contents.manifests, types, name)
            config = Config(config.cluster, cluster_config.pools, cluster_config.classes)
        for setting in addons.disagreements(config.cluster, contents.aws_node):
            if is_named:
                notes.append(f"The Cluster should have {setting}, as {setting.cause}.")
            else:
                config = replace(config, cluster=addons.with_setting(config.cluster, setting))
                notes.append(f"New nodes are planned with {setting}, as {setting.cause}.")
    _say_warnings(warnings, config, objects)
    catalog = catalog_file.read(catalog_path, reading.zones_of(objects))
    return savings_of(config, objects, catalog, config.cluster.name if is_named else name, now, notes)


def savings_of(
    config: Config, objects: Objects, catalog: Catalog, name: str, now: float, notes: Sequence[str] = ()
) -> Json:
    """Returns the savings report for objects that have been read. Raises CommandError if they lack nodes or pods."""
    snapshot = cluster_snapshot.snapshot(config, objects, catalog, reading.zones_of(objects), now)
    if objects.nodes and not snapshot.state.claims:
        raise CommandError(
            f"none of the {len(objects.nodes)} node(s) has a {labels.INSTANCE_TYPE} label with a type in the catalogue"
        )
    return report.as_json(snapshot, name, [*notes, *reading.check_objects(objects)])


def _parse_cluster_pools(manifests: list[Json], types: Mapping[str, InstanceType], name: str) -> Config:
    """Returns the configuration made of the cluster's NodePools and EC2NodeClasses."""
    try:
        return reader.read(["-"], types, io.BytesIO(sources.as_list_json(manifests).encode()), name).config
    except InvalidInputError as error:
        errors = (finding for finding in error.findings if finding.severity is Severity.ERROR)
        details = ". ".join(_describe_error(finding, manifests) for finding in errors)
        raise CommandError(
            f"cannot read the cluster's pools: {details}. Give a folder of pools to use those instead"
        ) from None


def _describe_error(finding: Finding, manifests: list[Json]) -> str:
    """Returns the finding's field and message, with the object's kind and name in place of "items[N]"."""
    field = finding.place.field
    item = re.match(r"items\[(?P<index>[0-9]+)\]\.?", field)
    if not item:
        return f"{field}: {finding.message}"
    manifest = manifests[int(item["index"])]
    return f"{manifest.get('kind')} {manifest['metadata']['name']}: {field[item.end() :]}: {finding.message}"


def _say_warnings(warnings: list[Finding], config: Config, objects: Objects) -> None:
    """Prints the manifests' warnings, except that they lack pools: this command also takes those of the cluster."""
    pool_names = {pool.name for pool in config.pools} | {node.labels.get(labels.NODE_POOL) for node in objects.nodes}
    settings_of_pools = {f"spec.pools.{name}" for name in pool_names}
    for warning in warnings:
        if warning.message != reader.NO_POOLS_WARNING and warning.place.field not in settings_of_pools:
            say(str(warning))
