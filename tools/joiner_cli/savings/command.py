"""`joiner savings`: finds the cluster and its pools among what it is given."""

import io
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from joiner.kube.transport import KubeError, Transport
from joiner.manifests import reader
from joiner.manifests.findings import Findings, InvalidInputError, Severity
from joiner.manifests.objects import Objects
from joiner.manifests.schema.base import REGION
from joiner.model.config.cluster import Cluster, Config
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner_cli import catalog_file
from joiner_cli.deployed import CommandError
from joiner_cli.output import say
from joiner_cli.savings import cluster_snapshot, reading, report
from joiner_cli.savings.report import Json
from joiner_local import bundled_types

DUMP_COMMAND = "kubectl get nodes,pods,daemonsets,ns,pvc,pv,sc,csinodes,pdb -A -o json"
_UNNAMED = "cluster"


@dataclass(frozen=True)
class Source:
    kubeconfig: str | None = None
    context: str | None = None


def savings(paths: list[str], source: Source, catalog: str | None, now: float) -> Json:
    """Raises InvalidInputError and CommandError. The kubeconfig is read only where the files hold no Node."""
    types = bundled_types.types() | catalog_file.read(catalog, bundled_types.DEFAULT_ZONES).types
    dump, piped = reading.Dump(), sys.stdin.buffer.read() if "-" in paths else b""
    rest = [path for path in paths if not (dump.takes(piped) if path == "-" else dump.takes_file(path))]
    config, found, notes, name = Config(Cluster(_UNNAMED), (), {}), Objects(), list[str](), _UNNAMED
    if rest:
        given = reader.read(rest, types, io.BytesIO(piped), _UNNAMED)
        _say_warnings(given.findings)
        config, found = given.config, given.objects
        if not (dump or found.nodes or found.pods or config.pools):  # or a failed dump would pass for another cluster
            raise CommandError(f"{', '.join(rest)} holds no Node and no pool; give the output of: {DUMP_COMMAND}")
    if (found.nodes or dump) and source != Source():
        raise CommandError("the files hold a cluster already; leave out either them, or --kubeconfig and --context")
    if dump and (found.nodes or found.pods):
        raise CommandError("Nodes or Pods were given beside a JSON dump; put them all in one form")
    if dump or not found.nodes:
        if found.pods:
            raise CommandError(f"the files hold pods but no Node; give the output of: {DUMP_COMMAND}")
        transport, name = (dump, name) if dump else reading.from_kubeconfig(source.kubeconfig, source.context)
        found, manifests, notes = _read(transport, "the dump" if dump else f"the cluster {name}")
        if manifests and not config.pools:
            own = _own_pools(manifests, types, name)
            config = Config(config.cluster, own.pools, own.classes)
    name = name if config.cluster.name == _UNNAMED else config.cluster.name
    return of_objects(config, found, catalog_file.read(catalog, zones_of(found)), name, now, notes)


def of_objects(
    config: Config, found: Objects, catalog: Catalog, name: str, now: float, notes: Sequence[str] = ()
) -> Json:
    snapshot = cluster_snapshot.snapshot(config, found, catalog, zones_of(found), now)
    if not snapshot.state.claims:
        raise CommandError(
            f"none of the {len(found.nodes)} node(s) has a {labels.INSTANCE_TYPE} label with a type in the catalogue"
            if found.nodes
            else f"there is no Node; give a cluster that has some, or the output of: {DUMP_COMMAND}"
        )
    if not found.pods:
        raise CommandError(f"there is no Pod, so every node would seem idle; give the output of: {DUMP_COMMAND}")
    owners = {(pod.namespace, pod.owner_name) for pod in found.pods if pod.owner_kind == "DaemonSet"}
    if missing := owners - {(each.namespace, each.name) for each in found.daemon_sets}:
        notes = [
            *notes,
            f"{len(missing)} DaemonSet(s) have pods but are not in the input, so new nodes seem too roomy.",
        ]
    return report.report(snapshot, name, notes)


def zones_of(found: Objects) -> list[str]:
    zones = {node.labels.get(labels.ZONE, "") for node in found.nodes}
    return sorted(zone for zone in zones if re.fullmatch(REGION + "[a-z]", zone)) or list(bundled_types.DEFAULT_ZONES)


def _own_pools(manifests: list[Json], types: Mapping[str, InstanceType], name: str) -> Config:
    try:
        return reader.read(["-"], types, io.BytesIO(reading.as_text(manifests).encode()), name).config
    except InvalidInputError as error:
        faults = []
        for each in (each for each in error.findings if each.severity is Severity.ERROR):
            item = re.match(r"items\[([0-9]+)\]\.?", each.place.field)
            whose = (
                f"{manifests[int(item[1])].get('kind')} {manifests[int(item[1])]['metadata']['name']}: " if item else ""
            )
            faults.append(f"{whose}{each.place.field[item.end() if item else 0 :]}: {each.message}")
        raise CommandError(
            f"cannot read the cluster's pools: {'. '.join(faults)}. Give a folder of pools to use those instead"
        ) from None


def _read(transport: Transport, what: str) -> reading.Reading:
    try:
        return reading.read(transport)
    except KubeError as error:
        advice = "; docs/migrating.md lists the rights that it needs" if error.status in (401, 403) else ""
        raise CommandError(f"cannot read {what}: {error}{advice}") from None


def _say_warnings(findings: Findings) -> None:
    for each in (each for each in findings if each.severity is Severity.WARNING):
        if "there is no NodePool" not in each.message:  # which is no fault here
            say(str(each))
