"""From paths to a validated configuration. Every fault is collected before any is reported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from msgspec.structs import replace

from joiner.manifests import (
    documents,
    lints,
    lowering,
    objects,
    placeholders,
    policies,
    rules,
    sources,
    tree,
    yaml_reader,
)
from joiner.manifests.dialects import linking
from joiner.manifests.dialects.common import strip_export
from joiner.manifests.findings import Findings, InvalidInputError, Place, Severity, closest, did_you_mean
from joiner.manifests.schema import cluster as cluster_schema
from joiner.manifests.schema import kubelet, node_class, node_pool
from joiner.manifests.tree import Map
from joiner.manifests.user_data import absorb, check_size
from joiner.manifests.validation import validate
from joiner.model.config.cluster import Cluster, Config
from joiner.model.config.node_class import AL2023, NodeClass, Selector
from joiner.model.config.node_pool import NodePool
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.ec2.catalog import InstanceType
from joiner.model.node_template import NodeTemplate

_DISCOVERY_TAG = "karpenter.sh/discovery"


@dataclass(frozen=True)
class Manifests:
    config: Config
    objects: objects.Objects
    as_v1: list[dict[str, Any]]  # every document, with Karpenter's converted
    findings: Findings


def read(
    paths: Sequence[str],
    types: Mapping[str, InstanceType],
    stdin: BinaryIO | None = None,
    cluster_name: str = "example",
    stdin_name: str = sources.STDIN,
) -> Manifests:
    """Raises InvalidInputError. `cluster_name` serves where there is no Cluster document."""
    findings = Findings()
    texts = sources.read_paths(paths, stdin, findings, stdin_name)
    found = documents.sort((each for name, text in texts for each in yaml_reader.parse(name, text, findings)), findings)
    cluster = _cluster(found, findings) or Cluster(cluster_name)
    converted = linking.to_v1(found, cluster.version, findings)
    classes, user_data = read_classes(converted.classes, findings)
    pools = []
    for document in converted.pools:
        source = validate(node_pool.NodePool, document, findings)
        rules.check_pool(document, findings)
        if source and (pool := _with_class(lowering.pool(source), document, converted, cluster, classes, findings)):
            used = classes[pool.node_class]
            node_template = NodeTemplate(cluster, pool, used, resolve_offline(used, ()), {})
            lints.check_pool(document, node_template, types, findings)
            owner = next((each for each in converted.classes if documents.name_of(each) == used.name), None)
            place = owner.at("spec").where("userData") if owner else document.place
            check_size(node_template, user_data.get(used.name, ""), place, findings)
            pools.append(pool)
    if not (found.pools or found.classes or cluster.live_pools or findings.count(Severity.ERROR)):
        findings.warning(
            Place(", ".join(stdin_name if path == "-" else path for path in paths)),
            "there is no NodePool or node class in the input",
        )
    read_objects = objects.read(found.objects, findings)
    if found.clusters and not findings.count(Severity.ERROR):
        policies.check(found.clusters[0].at("spec"), cluster, pools, types, findings)
    buffers = (*cluster.buffers, *policies.buffers(found.buffers, read_objects.templates, findings))
    cluster = replace(cluster, overlays=policies.overlays(found.overlays, findings), buffers=buffers)
    if findings.count(Severity.ERROR):
        raise InvalidInputError(findings)
    linking.keep_stray_kubelets(converted)
    everything = [*found.clusters, *converted.classes, *converted.pools, *found.overlays, *found.buffers]
    everything += [*found.objects, *found.others]
    config = Config(cluster, tuple(pools), classes, user_data)
    return Manifests(config, read_objects, [tree.plain(each) for each in everything], findings)


def _cluster(found: documents.Documents, findings: Findings) -> Cluster | None:
    if not found.clusters:
        return None
    document, *extra = found.clusters
    for other in extra:
        findings.error(
            other.where("kind"), f"there is already a Cluster at {document.place}; give each cluster its own folder"
        )
    strip_export(document, findings)
    placeholders.report(document, findings)
    source = validate(cluster_schema.Cluster, document, findings)
    rules.check_limits(document.at("spec", "limits"), findings)
    settings, names = document.at("spec", "pools"), [documents.name_of(pool) for pool in found.pools]
    for name in settings:
        rules.check_limits(settings.at(name, "limits"), findings)
        if name not in names and not (source and source.spec.live_pools.enabled):
            # A misspelt name would leave the real pool active, beside the autoscaler that has it.
            (findings.error if "mode" in settings.at(name) else findings.warning)(
                settings.where(name), f"there is no such pool{did_you_mean(name, names) or '; add it, or remove this'}"
            )
    return policies.with_policies(lowering.cluster(source), source.spec) if source else None


def read_classes(converted: list[Map], findings: Findings) -> tuple[dict[str, NodeClass], dict[str, str]]:
    classes, user_data = {}, {}
    for document in converted:
        source = validate(node_class.EC2NodeClass, document, findings)
        rules.check_class(document, findings)
        if source and (source.spec.ami_family or source.spec.ami_selector_terms[0].alias):
            name, place = source.metadata.name, document.at("spec").where("userData")
            classes[name] = absorb(lowering.ec2_node_class(source), source.spec.user_data, place, findings)
            lints.check_class(document, classes[name], findings)
            if source.spec.user_data:
                user_data[name] = source.spec.user_data
    return classes, user_data


def _with_class(
    pool: NodePool,
    document: Map,
    converted: linking.V1,
    cluster: Cluster,
    classes: dict[str, NodeClass],
    findings: Findings,
) -> NodePool | None:
    """Adds a default class where the pool's is absent. None where its class was refused."""
    written = [documents.name_of(each) for each in converted.classes]
    if pool.node_class in written:
        return pool if pool.node_class in classes else None
    place = document.at("spec", "template", "spec", "nodeClassRef").where("name")
    unused = set(written) - set(map(linking.class_name, converted.pools))
    if meant := closest(pool.node_class, unused, 0.8):
        findings.error(place, f"there is no node class {pool.node_class}; did you mean {meant}, which no pool uses?")
        return None
    findings.warning(
        place,
        f"there is no node class {pool.node_class}, so AL2023's defaults are used, "
        "with the subnets and security groups "
        f"tagged {_DISCOVERY_TAG} for this cluster{did_you_mean(pool.node_class, written) or '; add the class'}",
    )
    discovery = (Selector(tags={_DISCOVERY_TAG: cluster.name}),)
    default = NodeClass(
        pool.node_class,
        subnets=discovery,
        security_groups=discovery,
        metadata_options=lowering.for_ec2(node_class.MetadataOptions()),
    )
    if block := converted.stray_kubelets.get(pool.name):
        settings = validate(kubelet.Kubelet, block, findings)
        rules.check_kubelet(block, AL2023.lower(), findings)
        default = replace(default, kubelet=lowering.kubelet(settings or kubelet.Kubelet()))
        pool = replace(pool, node_class=f"{pool.node_class}/{pool.name}")  # no written class can have this name
    classes[pool.node_class] = default
    return pool
