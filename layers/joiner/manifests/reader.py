"""Reads manifests into a validated configuration. `read` is this package's entry point.

A pool or node class goes through these modules in turn. Each step adds to the findings and carries on, so that one
run reports every error.

1. `sources`, `folders` and `yaml_reader` turn paths into trees that remember their lines.
2. `documents` groups the trees by kind.
3. `conversion` rewrites Karpenter's older API versions as v1.
4. `validation` checks each tree against its `schema`, and `cross_field_checks` compares its fields.
5. `to_model` builds the model's NodePool or NodeClass.
6. `lints` and `user_data` check that the result can launch and boot a node.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import replace

from joiner.kube import addons
from joiner.manifests import (
    cross_field_checks,
    documents,
    folders,
    lints,
    objects,
    policies,
    sources,
    to_model,
    tree,
    unexpanded,
    user_data,
)
from joiner.manifests.conversion import pools_and_classes
from joiner.manifests.conversion.fields import strip_server_fields
from joiner.manifests.conversion.pools_and_classes import V1Documents
from joiner.manifests.documents import Documents, name_of
from joiner.manifests.findings import Findings, InvalidInputError, Place, Severity, closest_match, did_you_mean
from joiner.manifests.schema import cluster as cluster_schema
from joiner.manifests.schema import kubelet as kubelet_schema
from joiner.manifests.schema import node_class as class_schema
from joiner.manifests.schema import node_pool as pool_schema
from joiner.manifests.schema.kubelet_passed_through import PassedThrough
from joiner.manifests.tree import Map
from joiner.manifests.validation import validate
from joiner.model.config.cluster import Cluster, Config
from joiner.model.config.node_class import AL2023, NodeClass, Selector
from joiner.model.config.node_pool import NodePool
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.ec2.catalog import InstanceType
from joiner.model.node_template import NodeTemplate

NO_POOLS_WARNING = "there is no NodePool or node class in the input"

_DISCOVERY_TAG = "karpenter.sh/discovery"
_MAX_TEMPLATE_BYTES = 12_000  # each NodeClaim holds a copy, and 99 of them must fit one transaction


@dataclass(frozen=True)
class Manifests:
    """Everything that was read from valid input."""

    config: Config
    objects: objects.Objects
    as_v1: list[dict[str, Any]]  # every document, with Karpenter's kinds converted to v1
    findings: Findings  # warnings and notes


def read(
    paths: Sequence[str],
    types: Mapping[str, InstanceType],
    stdin: BinaryIO | None = None,
    cluster_name: str = "example",
    stdin_name: str = sources.STDIN,
    only_plans: bool = False,
) -> Manifests:
    """Reads the manifests at `paths`, or raises InvalidInputError with every finding.

    Pools are checked against the instance `types`. `cluster_name` is used if there is no Cluster document. With
    `only_plans`, a fault that matters only to a deploy is a warning.
    """
    findings = Findings(only_plans)
    texts = sources.read_paths(paths, stdin, findings, stdin_name)
    named = {stdin_name, *(str(Path(path)) for path in paths)}
    by_kind = documents.group_by_kind(folders.parse_all(texts, named, findings), findings)

    cluster = _checked_against_addons(_read_cluster(by_kind, findings) or Cluster(cluster_name), by_kind, findings)
    converted = pools_and_classes.to_v1(by_kind, cluster.version, findings)
    classes, user_data_by_class = read_classes(converted.classes, cluster, findings)
    _check_interface_cap(by_kind, classes, findings)
    pools = _read_pools(converted, cluster, classes, user_data_by_class, types, findings)
    has_configuration = by_kind.pools or by_kind.classes or cluster.live_pools
    if not has_configuration and not findings.count(Severity.ERROR):
        whole_input = Place(", ".join(stdin_name if path == "-" else path for path in paths))
        findings.warning(whole_input, NO_POOLS_WARNING)

    kube_objects = objects.read(by_kind.objects, findings)
    # After an error a pool may be missing from `pools`, and the policies that name that pool would be blamed.
    if by_kind.clusters and not findings.count(Severity.ERROR):
        policies.check_references(by_kind.clusters[0].at("spec"), cluster, pools, types, findings)
    buffers = (*cluster.buffers, *policies.read_buffers(by_kind.buffers, kube_objects.templates, findings))
    cluster = replace(cluster, overlays=policies.read_overlays(by_kind.overlays, findings), buffers=buffers)
    if findings.count(Severity.ERROR):
        raise InvalidInputError(findings)

    config = Config(cluster, tuple(pools), classes, user_data_by_class)
    return Manifests(config, kube_objects, _printable_documents(by_kind, converted), findings)


def read_classes(
    class_documents: list[Map], cluster: Cluster, findings: Findings
) -> tuple[dict[str, NodeClass], dict[str, str]]:
    """Returns the node classes in v1 documents, and their user data, both by class name. Unreadable ones are absent."""
    classes = {}
    user_data_by_class = {}
    for document in class_documents:
        unexpanded.stand_in_for_variables(document, findings)
        validate(PassedThrough, document.at("spec", "kubelet"), findings)
        manifest = validate(class_schema.EC2NodeClass, document, findings)
        cross_field_checks.check_class(document, findings)
        if manifest is None:
            continue
        spec = manifest.spec
        if not (spec.ami_family or spec.ami_selector_terms[0].alias):
            continue  # the AMI family is unknown, which has been reported
        place = document.at("spec").place_of("userData")
        node_class = user_data.apply_to_class(to_model.node_class(manifest), spec.user_data, place, findings)
        lints.check_class(document, node_class, cluster, findings)
        classes[node_class.name] = node_class
        if spec.user_data:
            user_data_by_class[node_class.name] = spec.user_data
    return classes, user_data_by_class


def read_pool(document: Map, findings: Findings) -> NodePool | None:
    """Returns the pool in a v1 document, or None if it cannot be read. The pool's node class is not looked up."""
    manifest = validate(pool_schema.NodePool, document, findings)
    cross_field_checks.check_pool(document, findings)
    if manifest is None:
        return None
    pool = to_model.node_pool(manifest)
    template_bytes = len(msgspec.json.encode((pool.labels, pool.annotations, pool.taints, pool.startup_taints)))
    if template_bytes > _MAX_TEMPLATE_BYTES:
        message = (
            f"its labels, annotations and taints take more than {_MAX_TEMPLATE_BYTES:,} bytes, "
            "so a launch of many nodes can be too large to store; shorten them"
        )
        findings.warning(document.at("spec").place_of("template"), message)
    return pool


def offline_node_template(cluster: Cluster, pool: NodePool, node_class: NodeClass) -> NodeTemplate:
    """Returns a node template for checks that call no AWS API, in which every selector is assumed to match."""
    return NodeTemplate(cluster, pool, node_class, resolve_offline(node_class, ()), {})


def _read_cluster(by_kind: Documents, findings: Findings) -> Cluster | None:
    """Returns the Cluster with its policies, or None if there is no Cluster document or it cannot be read."""
    if not by_kind.clusters:
        return None
    document, *extras = by_kind.clusters
    for extra in extras:
        message = f"there is already a Cluster at {document.place}; give each cluster its own folder"
        findings.error(extra.place_of("kind"), message)
    strip_server_fields(document, findings)
    unexpanded.report(document, findings)
    manifest = validate(cluster_schema.Cluster, document, findings)
    cross_field_checks.check_limits(document.at("spec", "limits"), findings)

    pool_settings = document.at("spec", "pools")
    pool_names = [name_of(pool) for pool in by_kind.pools]
    has_live_pools = manifest is not None and manifest.spec.live_pools.enabled
    for name in pool_settings:
        cross_field_checks.check_limits(pool_settings.at(name, "limits"), findings)
        if name not in pool_names and not has_live_pools:
            # A mode under a misspelt name would leave the real pool active, beside the autoscaler that manages it.
            report = findings.error if "mode" in pool_settings.at(name) else findings.warning
            fix = did_you_mean(name, pool_names) or "; add it, or remove this"
            report(pool_settings.place_of(name), f"there is no such pool{fix}")
    return policies.with_policies(to_model.cluster(manifest), manifest.spec) if manifest else None


def _checked_against_addons(cluster: Cluster, by_kind: Documents, findings: Findings) -> Cluster:
    """Warns where aws-node or Karpenter's Deployment is in the input, and calls for a setting that the Cluster lacks.

    Without a Cluster document, a plan takes those settings.
    """
    for setting in addons.disagreements(cluster, [*by_kind.objects, *by_kind.others]):
        assert isinstance(setting.source, Map)
        place = setting.source.place
        if findings.only_plans and not by_kind.clusters:
            cluster = addons.with_setting(cluster, setting)
            findings.warning(place, f"{setting.cause}, so this plan has {setting}; a deploy needs that in its Cluster")
        else:
            findings.warning(place, f"{setting.cause}; set {setting} in the Cluster")
    return cluster


def _check_interface_cap(by_kind: Documents, classes: dict[str, NodeClass], findings: Findings) -> None:
    cap = addons.interface_cap([*by_kind.objects, *by_kind.others])
    if cap and not all(each.kubelet.max_pods or each.is_windows for each in classes.values()):
        aws_node = next(each for each in (*by_kind.objects, *by_kind.others) if name_of(each) == "aws-node")
        findings.warning(aws_node.place, f"{cap}; {addons.INTERFACE_CAP_FIX}")


def _read_pools(
    converted: V1Documents,
    cluster: Cluster,
    classes: dict[str, NodeClass],
    user_data_by_class: Mapping[str, str],
    types: Mapping[str, InstanceType],
    findings: Findings,
) -> list[NodePool]:
    """Returns the readable pools, each checked together with its node class. May add default classes to `classes`."""
    pools = []
    for document in converted.pools:
        pool = read_pool(document, findings)
        if pool is not None:
            pool = _resolve_class(pool, document, converted, cluster, classes, findings)
        if pool is None:
            continue
        node_class = classes[pool.node_class]
        node_template = offline_node_template(cluster, pool, node_class)
        lints.check_pool(document, node_template, types, findings)
        class_document = next((written for written in converted.classes if name_of(written) == node_class.name), None)
        place = class_document.at("spec").place_of("userData") if class_document else document.place
        user_data.check_rendering(node_template, user_data_by_class.get(node_class.name, ""), place, findings)
        pools.append(pool)
    return pools


def _resolve_class(
    pool: NodePool,
    document: Map,
    converted: V1Documents,
    cluster: Cluster,
    classes: dict[str, NodeClass],
    findings: Findings,
) -> NodePool | None:
    """Returns the pool once `classes` has its node class, or None if that class is unreadable or looks misspelt.

    If the input has no class of that name, a default class is added to `classes`, with a warning.
    """
    class_name = pool.node_class
    written_names = [name_of(written) for written in converted.classes]
    if class_name in written_names:
        return pool if class_name in classes else None
    place = document.at("spec", "template", "spec", "nodeClassRef").place_of("name")
    unused_names = set(written_names) - set(map(pools_and_classes.class_name_of, converted.pools))
    if meant := closest_match(class_name, unused_names, cutoff=0.8):
        findings.error(place, f"there is no node class {class_name}; did you mean {meant}, which no pool uses?")
        return None
    fix = did_you_mean(class_name, written_names) or "; add the class"
    findings.warning(
        place,
        f"there is no node class {class_name}, so AL2023's defaults are used, "
        f"with the subnets and security groups tagged {_DISCOVERY_TAG} for this cluster{fix}",
    )
    default_class = _default_class(class_name, cluster)
    if kubelet_block := converted.kubelets_without_class.get(pool.name):
        # The pool has its own kubelet settings, so it cannot share the default class with other pools.
        validate(PassedThrough, kubelet_block, findings)
        settings = validate(kubelet_schema.Kubelet, kubelet_block, findings)
        cross_field_checks.check_kubelet(kubelet_block, AL2023.lower(), findings)
        default_class = replace(default_class, kubelet=to_model.kubelet(settings or kubelet_schema.Kubelet()))
        pool = replace(pool, node_class=f"{class_name}/{pool.name}")  # no written class can have this name
    classes[pool.node_class] = default_class
    return pool


def _default_class(name: str, cluster: Cluster) -> NodeClass:
    """Returns an AL2023 class that finds its subnets and security groups by Karpenter's discovery tag."""
    discovery = (Selector(tags={_DISCOVERY_TAG: cluster.name}),)
    metadata_options = to_model.ec2_parameters(class_schema.MetadataOptions())
    return NodeClass(name, subnets=discovery, security_groups=discovery, metadata_options=metadata_options)


def _printable_documents(by_kind: Documents, converted: V1Documents) -> list[dict[str, Any]]:
    """Returns every document as `joiner convert` prints it."""
    pools_and_classes.annotate_kubelets_without_class(converted)
    in_order = [
        *by_kind.clusters,
        *converted.classes,
        *converted.pools,
        *by_kind.overlays,
        *by_kind.buffers,
        *by_kind.objects,
        *by_kind.others,
    ]
    return [tree.plain(document) for document in in_order]
