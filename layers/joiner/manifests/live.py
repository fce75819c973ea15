"""Reading one NodePool or EC2NodeClass of the cluster's, by the rules for files."""

import json
from collections.abc import Mapping
from typing import Any

from joiner.manifests import documents, lints, lowering, reader, rules, yaml_reader
from joiner.manifests.dialects import linking
from joiner.manifests.findings import Findings, Severity
from joiner.manifests.schema import node_pool
from joiner.manifests.user_data import check_size
from joiner.manifests.validation import validate
from joiner.model.config.cluster import Cluster
from joiner.model.config.live_pools import INVALID, NO_CLASS, Fault
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.ec2.catalog import InstanceType
from joiner.model.node_template import NodeTemplate


class RefusedError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        self.fault = Fault(reason, message)


def read_class(source: dict[str, Any], cluster: Cluster) -> tuple[NodeClass, str, str]:
    """The class, its user data, and any warnings."""
    findings = Findings()
    converted = _converted(source, cluster, findings)
    classes, user_data = reader.read_classes(converted.classes, findings)
    for name, each in classes.items():
        node_template = NodeTemplate(cluster, NodePool(name, name), each, resolve_offline(each, ()), {})
        check_size(node_template, user_data.get(name, ""), converted.classes[0].at("spec").where("userData"), findings)
    warnings = _warnings(findings, is_read=bool(classes))
    return next(iter(classes.values())), "".join(user_data.values()), warnings


def read_pool(
    source: dict[str, Any], cluster: Cluster, classes: Mapping[str, NodeClass], types: Mapping[str, InstanceType]
) -> tuple[NodePool, str]:
    """The pool, and any warnings."""
    findings, pool = Findings(), None
    converted = _converted(source, cluster, findings)
    for block in converted.stray_kubelets.values():
        findings.error(block.place, "belongs in the EC2NodeClass; move it")
    for document in converted.pools:
        written = validate(node_pool.NodePool, document, findings)
        rules.check_pool(document, findings)
        if (pool := lowering.pool(written) if written else None) and (used := classes.get(pool.node_class)):
            node_template = NodeTemplate(cluster, pool, used, resolve_offline(used, ()), {})
            lints.check_pool(document, node_template, types, findings, is_bundled=False)
    warnings = _warnings(findings, is_read=pool is not None)
    assert pool is not None
    if pool.node_class not in classes:
        raise RefusedError(NO_CLASS, f"there is no valid EC2NodeClass {pool.node_class}")
    return pool, warnings


def _converted(source: dict[str, Any], cluster: Cluster, findings: Findings) -> linking.V1:
    found = documents.sort(yaml_reader.parse("", json.dumps(source, ensure_ascii=False), findings), findings)
    return linking.to_v1(found, cluster.version, findings)


def _warnings(findings: Findings, is_read: bool) -> str:
    """Raises where there is an error."""

    def said(severity: Severity) -> str:
        own = (each for each in findings if each.severity is severity)
        return ". ".join(": ".join(filter(None, (each.place.field, each.message))) for each in own)

    if said(Severity.ERROR) or not is_read:
        raise RefusedError(INVALID, said(Severity.ERROR) or "it cannot be read")
    return said(Severity.WARNING)
