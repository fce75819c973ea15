"""Reads one object that came from the API server, by the same rules as a file."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from joiner.manifests import documents, lints, policies, reader, user_data, yaml_reader
from joiner.manifests.conversion import pools_and_classes
from joiner.manifests.findings import Findings, Severity
from joiner.model.config.cluster import Cluster
from joiner.model.config.headroom import CapacityBuffer
from joiner.model.config.live_pools import NODE_CLASS_NOT_FOUND, VALIDATION_FAILED, Fault
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.pricing import Overlay
from joiner.model.ec2.catalog import InstanceType


class RefusedError(Exception):
    """The object cannot be used. `fault` holds the reason and message to report."""

    def __init__(self, reason: str, message: str) -> None:
        self.fault = Fault(reason, message)


class AcceptedClass(NamedTuple):
    node_class: NodeClass
    user_data: str
    warnings: str  # joined into one message; empty if there are none


class AcceptedPool(NamedTuple):
    pool: NodePool
    warnings: str  # joined into one message; empty if there are none


def read_class(source: dict[str, Any], cluster: Cluster) -> AcceptedClass:
    """Reads an EC2NodeClass, or raises RefusedError."""
    findings = Findings()
    converted = _convert(source, cluster, findings)
    classes, user_data_by_class = reader.read_classes(converted.classes, cluster, findings)
    if not classes:
        raise _invalid(findings)
    (node_class,) = classes.values()
    name = node_class.name
    class_user_data = user_data_by_class.get(name, "")
    # The class is read without its pools, so its user data is rendered for an empty pool.
    node_template = reader.offline_node_template(cluster, NodePool(name, name), node_class)
    place = converted.classes[0].at("spec").place_of("userData")
    user_data.check_rendering(node_template, class_user_data, place, findings)
    if findings.count(Severity.ERROR):
        raise _invalid(findings)
    return AcceptedClass(node_class, class_user_data, _summary(findings, Severity.WARNING))


def read_pool(
    source: dict[str, Any],
    cluster: Cluster,
    classes: Mapping[str, NodeClass],
    user_data_by_class: Mapping[str, str],
    types: Mapping[str, InstanceType],
) -> AcceptedPool:
    """Reads a NodePool, or raises RefusedError. The pool's node class must be among `classes`."""
    findings = Findings()
    converted = _convert(source, cluster, findings)
    for kubelet_block in converted.kubelets_without_class.values():
        findings.error(kubelet_block.place, "belongs in the EC2NodeClass; move it")
    pool = None
    for document in converted.pools:
        pool = reader.read_pool(document, findings)
        if pool is not None and pool.node_class in classes:
            node_template = reader.offline_node_template(cluster, pool, classes[pool.node_class])
            lints.check_pool(document, node_template, types, findings)
            user_data.check_rendering(
                node_template, user_data_by_class.get(pool.node_class, ""), document.place, findings
            )
    if pool is None or findings.count(Severity.ERROR):
        raise _invalid(findings)
    if pool.node_class not in classes:
        raise RefusedError(NODE_CLASS_NOT_FOUND, f"there is no valid EC2NodeClass {pool.node_class}")
    return AcceptedPool(pool, _summary(findings, Severity.WARNING))


def read_overlay(source: dict[str, Any]) -> tuple[Overlay, str]:
    """Returns a NodeOverlay and its warnings, or raises RefusedError."""
    findings = Findings()
    overlays = policies.read_overlays(_parse(source, findings).overlays, findings)
    if findings.count(Severity.ERROR):
        raise _invalid(findings)
    return overlays[0], _summary(findings, Severity.WARNING)


def read_buffer(source: dict[str, Any]) -> tuple[CapacityBuffer, str]:
    """Returns a CapacityBuffer and its warnings, or raises RefusedError."""
    findings = Findings()
    buffers = list(policies.read_buffers(_parse(source, findings).buffers, {}, findings))
    if findings.count(Severity.ERROR):
        raise _invalid(findings)
    return replace(buffers[0], is_live=True), _summary(findings, Severity.WARNING)


def _parse(source: dict[str, Any], findings: Findings) -> documents.Documents:
    """Parses the object as if it were a JSON file."""
    return documents.group_by_kind(yaml_reader.parse("", json.dumps(source), findings), findings)


def _convert(source: dict[str, Any], cluster: Cluster, findings: Findings) -> pools_and_classes.V1Documents:
    return pools_and_classes.to_v1(_parse(source, findings), cluster.version, findings)


def _invalid(findings: Findings) -> RefusedError:
    return RefusedError(VALIDATION_FAILED, _summary(findings, Severity.ERROR) or "it cannot be read")


def _summary(findings: Findings, severity: Severity) -> str:
    """Joins the findings of one severity into one message. It names fields, as the object has no file or lines."""
    return ". ".join(
        ": ".join(filter(None, (finding.place.field, finding.message)))
        for finding in findings
        if finding.severity is severity
    )
