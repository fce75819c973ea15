"""`joiner savings`: finds the cluster's objects and pools in files or through a kubeconfig, and reports on them."""

import io
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from msgspec.structs import replace

from joiner.kube import addons
from joiner.kube.transport import KubeError, Transport
from joiner.manifests import reader
from joiner.manifests.findings import Finding, InvalidInputError, Severity
from joiner.manifests.objects import Objects
from joiner.model.config.cluster import Cluster, Config
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner_cli import catalog_file
from joiner_cli.deployed import CommandError
from joiner_cli.output import say
from joiner_cli.savings import cluster_snapshot, report, sources
from joiner_cli.savings.report import Json
from joiner_local import bundled_types

_DUMP_COMMAND = "kubectl get nodes,pods,daemonsets,ns,pvc,pv,sc,csinodes,pdb -A -o json"
_UNNAMED = "cluster"


@dataclass(frozen=True)
class KubeconfigOptions:
    """The values of `--kubeconfig` and `--context`."""

    kubeconfig: str | None = None
    context: str | None = None


def savings(paths: list[str], options: KubeconfigOptions, catalog_path: str | None, now: float) -> Json:
    """Returns the savings report. Raises InvalidInputError or CommandError.

    Nodes and pods come from a JSON dump among `paths`, from manifests among `paths`, or else from the kubeconfig's
    cluster. Pools come from the manifests if those have any, and otherwise from the dump or the cluster.
    """
    types = bundled_types.types() | catalog_file.read(catalog_path, bundled_types.DEFAULT_ZONES).types
    stdin = sys.stdin.buffer.read() if "-" in paths else b""
    dump = sources.Dump()
    manifest_paths = []
    for path in paths:
        is_dump = dump.try_add(stdin) if path == "-" else dump.try_add_file(path)
        if not is_dump:
            manifest_paths.append(path)

    config = Config(Cluster(_UNNAMED), (), {})
    objects = Objects()
    warnings: list[Finding] = []
    if manifest_paths:
        manifests = reader.read(manifest_paths, types, io.BytesIO(stdin), _UNNAMED, only_plans=True)
        warnings = [finding for finding in manifests.findings if finding.severity is Severity.WARNING]
        config = manifests.config
        objects = manifests.objects
        # After a failed `kubectl get`, going on would report on the kubeconfig's cluster, which may be another one.
        if not (dump or objects.nodes or objects.pods or config.pools):
            names = ", ".join(manifest_paths)
            raise CommandError(f"{names} holds no Node and no pool; give the output of: {_DUMP_COMMAND}")
    _check_single_source(objects, dump, options)

    name = _UNNAMED
    notes: list[str] = []
    if not objects.nodes:
        if dump:
            contents = _read_cluster(dump, "the dump")
        else:
            transport, name = sources.from_kubeconfig(options.kubeconfig, options.context)
            contents = _read_cluster(transport, f"the cluster {name}")
        objects = contents.objects
        notes = contents.notes
        if contents.manifests and not config.pools:
            cluster_config = _parse_cluster_pools(contents.manifests, types, name)
            config = Config(config.cluster, cluster_config.pools, cluster_config.classes)
        for setting in addons.disagreements(config.cluster, contents.aws_node):
            if config.cluster.name == _UNNAMED:
                config = replace(config, cluster=addons.with_setting(config.cluster, setting))
                notes.append(f"New nodes are planned with {setting}, as {setting.cause}.")
            else:
                notes.append(f"The Cluster should have {setting}, as {setting.cause}.")
    _say_warnings(warnings, config, objects)
    if config.cluster.name != _UNNAMED:
        name = config.cluster.name
    return savings_of(config, objects, catalog_file.read(catalog_path, _zones_of(objects)), name, now, notes)


def savings_of(
    config: Config, objects: Objects, catalog: Catalog, name: str, now: float, notes: Sequence[str] = ()
) -> Json:
    """Returns the savings report for objects that have been read. Raises CommandError if they lack nodes or pods."""
    snapshot = cluster_snapshot.snapshot(config, objects, catalog, _zones_of(objects), now)
    if not objects.nodes:
        raise CommandError(f"there is no Node; give a cluster that has some, or the output of: {_DUMP_COMMAND}")
    if not snapshot.state.claims:
        raise CommandError(
            f"none of the {len(objects.nodes)} node(s) has a {labels.INSTANCE_TYPE} label with a type in the catalogue"
        )
    if not objects.pods:
        raise CommandError(f"there is no Pod, so every node would seem idle; give the output of: {_DUMP_COMMAND}")
    owners = {(pod.namespace, pod.owner_name) for pod in objects.pods if pod.owner_kind == "DaemonSet"}
    if missing := owners - {(daemon_set.namespace, daemon_set.name) for daemon_set in objects.daemon_sets}:
        note = f"{len(missing)} DaemonSet(s) have pods but are not in the input, so new nodes seem too roomy."
        notes = [*notes, note]
    return report.as_json(snapshot, name, notes)


def _check_single_source(from_manifests: Objects, dump: sources.Dump, options: KubeconfigOptions) -> None:
    """Raises CommandError if the nodes and the pods would come from more than one place."""
    if (from_manifests.nodes or dump) and options != KubeconfigOptions():
        raise CommandError("the files hold a cluster already; leave out either them, or --kubeconfig and --context")
    if dump and (from_manifests.nodes or from_manifests.pods):
        raise CommandError("Nodes or Pods were given beside a JSON dump; put them all in one form")
    if from_manifests.pods and not from_manifests.nodes:
        raise CommandError(f"the files hold pods but no Node; give the output of: {_DUMP_COMMAND}")


def _zones_of(objects: Objects) -> list[str]:
    """Returns the zones that the nodes are in, or the default zones if no node names one."""
    zones = {node.labels.get(labels.ZONE, "") for node in objects.nodes}
    return sorted(zone for zone in zones if labels.region_of(zone)) or list(bundled_types.DEFAULT_ZONES)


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


def _read_cluster(transport: Transport, description: str) -> sources.ClusterContents:
    try:
        return sources.read(transport)
    except KubeError as error:
        is_denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        advice = "; docs/migrating.md lists the rights that it needs" if is_denied else ""
        raise CommandError(f"cannot read {description}: {error}{advice}") from None


def _say_warnings(warnings: list[Finding], config: Config, objects: Objects) -> None:
    """Prints the manifests' warnings, except that they lack pools: this command also takes those of the cluster."""
    pool_names = {pool.name for pool in config.pools} | {node.labels.get(labels.NODE_POOL) for node in objects.nodes}
    settings_of_pools = {f"spec.pools.{name}" for name in pool_names}
    for warning in warnings:
        if warning.message != reader.NO_POOLS_WARNING and warning.place.field not in settings_of_pools:
            say(str(warning))
