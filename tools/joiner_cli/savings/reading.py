"""Finds a cluster's objects in files or through a kubeconfig, for `joiner savings` and `joiner diff`."""

import io
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from joiner.kube.transport import KubeError, Transport
from joiner.manifests import reader
from joiner.manifests.findings import Finding, Severity
from joiner.manifests.objects import Objects
from joiner.model.config.cluster import Cluster, Config
from joiner.model.ec2.catalog import InstanceType
from joiner.model.k8s import labels
from joiner_cli import catalog_file
from joiner_cli.deployed import CommandError
from joiner_cli.savings import sources
from joiner_local import bundled_types

_DUMP_COMMAND = "kubectl get nodes,pods,daemonsets,ns,pvc,pv,sc,csinodes,pdb -A -o json"
UNNAMED = "cluster"


@dataclass(frozen=True)
class KubeconfigOptions:
    """The values of `--kubeconfig` and `--context`."""

    kubeconfig: str | None = None
    context: str | None = None


class Found(NamedTuple):
    """What was read."""

    config: Config  # of the manifests among the paths
    warnings: list[Finding]  # about those manifests
    objects: Objects
    name: str  # of the kubeconfig's context, or UNNAMED
    notes: list[str]  # for the user, on what could not be read
    contents: sources.ClusterContents | None  # None if the objects came from manifests


def known_types(catalog_path: str | None) -> Mapping[str, InstanceType]:
    return bundled_types.types() | catalog_file.read(catalog_path, bundled_types.DEFAULT_ZONES).types


def read(paths: list[str], options: KubeconfigOptions, types: Mapping[str, InstanceType]) -> Found:
    """Reads nodes and pods from a JSON dump or manifests among `paths`, or else from the kubeconfig's cluster.

    Raises InvalidInputError or CommandError.
    """
    stdin = sys.stdin.buffer.read() if "-" in paths else b""
    dump = sources.Dump()
    manifest_paths = []
    for path in paths:
        is_dump = dump.try_add(stdin) if path == "-" else dump.try_add_file(path)
        if not is_dump:
            manifest_paths.append(path)

    config = Config(Cluster(UNNAMED), (), {})
    objects = Objects()
    warnings: list[Finding] = []
    if manifest_paths:
        manifests = reader.read(manifest_paths, types, io.BytesIO(stdin), UNNAMED, only_plans=True)
        warnings = [finding for finding in manifests.findings if finding.severity is Severity.WARNING]
        config = manifests.config
        objects = manifests.objects
        # After a failed `kubectl get`, going on would report on the kubeconfig's cluster, which may be another one.
        if not (dump or objects.nodes or objects.pods or config.pools):
            names = ", ".join(manifest_paths)
            raise CommandError(f"{names} holds no Node and no pool; give the output of: {_DUMP_COMMAND}")
    _check_single_source(objects, dump, options)

    if objects.nodes:
        return Found(config, warnings, objects, UNNAMED, [], None)
    if dump:
        name, contents = UNNAMED, _read_cluster(dump, "the dump")
    else:
        transport, name = sources.from_kubeconfig(options.kubeconfig, options.context)
        contents = _read_cluster(transport, f"the cluster {name}")
    return Found(config, warnings, contents.objects, name, contents.notes, contents)


def check_objects(objects: Objects) -> list[str]:
    """Raises CommandError if the objects lack nodes or pods. Returns notes on what else they lack."""
    if not objects.nodes:
        raise CommandError(f"there is no Node; give a cluster that has some, or the output of: {_DUMP_COMMAND}")
    if not objects.pods:
        raise CommandError(f"there is no Pod, so every node would seem idle; give the output of: {_DUMP_COMMAND}")
    owners = {(pod.namespace, pod.owner_name) for pod in objects.pods if pod.owner_kind == "DaemonSet"}
    if missing := owners - {(daemon_set.namespace, daemon_set.name) for daemon_set in objects.daemon_sets}:
        return [f"{len(missing)} DaemonSet(s) have pods but are not in the input, so new nodes seem too roomy."]
    return []


def zones_of(objects: Objects) -> list[str]:
    """Returns the zones that the nodes are in, or the default zones if no node names one."""
    zones = {node.labels.get(labels.ZONE, "") for node in objects.nodes}
    return sorted(zone for zone in zones if labels.region_of(zone)) or list(bundled_types.DEFAULT_ZONES)


def _check_single_source(from_manifests: Objects, dump: sources.Dump, options: KubeconfigOptions) -> None:
    """Raises CommandError if the nodes and the pods would come from more than one place."""
    if (from_manifests.nodes or dump) and options != KubeconfigOptions():
        raise CommandError("the files hold a cluster already; leave out either them, or --kubeconfig and --context")
    if dump and (from_manifests.nodes or from_manifests.pods):
        raise CommandError("Nodes or Pods were given beside a JSON dump; put them all in one form")
    if from_manifests.pods and not from_manifests.nodes:
        raise CommandError(f"the files hold pods but no Node; give the output of: {_DUMP_COMMAND}")


def _read_cluster(transport: Transport, description: str) -> sources.ClusterContents:
    try:
        return sources.read(transport)
    except KubeError as error:
        is_denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        advice = "; docs/migrating.md lists the rights that it needs" if is_denied else ""
        raise CommandError(f"cannot read {description}: {error}{advice}") from None
