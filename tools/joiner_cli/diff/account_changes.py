"""The changes to a node class or to the Kubernetes version whose effect depends on what the account holds.

The running Joiner compares a node's AMI with the one that its class selects. Without an account, this module can only
compare the two configurations. It counts a likely replacement as drift, and says what it has assumed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from joiner.model.config.cluster import minor_version
from joiner.model.config.node_class import NodeClass, Selector
from joiner.model.k8s.nodes import Node
from joiner.model.node_template import NodeTemplate

_LATEST = "latest"


class Change(NamedTuple):
    """What a change does to a node. Either field may be empty."""

    drift: str = ""  # how the node drifts
    doubt: str = ""  # what could not be judged, as a sentence that applies to the whole pool


def changes_for(node: Node, base: NodeTemplate, head: NodeTemplate) -> Iterator[Change]:
    """Yields what the step from one version of the node's pool to the next does to the node."""
    yield from _image_changes(base.node_class, head.node_class)
    yield from _version_changes(node, base.cluster.version, head.cluster.version, head.node_class)
    yield from _selector_changes(base.node_class, head.node_class)


def _image_changes(base: NodeClass, head: NodeClass) -> Iterator[Change]:
    before, after = _describe_images(base), _describe_images(head)
    if before == after:
        return
    drift = f"its AMI changes from {before} to {after}"
    are_pinned = base.alias and head.alias and _LATEST not in (base.alias[1], head.alias[1])
    base_ids, head_ids = _ids(base.images), _ids(head.images)
    if are_pinned or base.family != head.family or (base_ids and head_ids and base_ids.isdisjoint(head_ids)):
        yield Change(drift)
    else:
        yield Change(drift, f"They count as drifted, but stay if {before} and {after} select the same AMI for them.")


def _version_changes(node: Node, base: str | None, head: str | None, node_class: NodeClass) -> Iterator[Change]:
    """A Cluster's kubernetesVersion upgrades nothing, so a change of it stands for an upgrade of the control plane."""
    if head is None or head == base:
        return
    running = _kubelet_version(node) or base
    if running is None:
        yield Change(
            doubt=f"They name no kubelet version, so it is not known whether Kubernetes {head} is new to them."
        )
    elif minor_version(running) == minor_version(head):
        return
    elif node_class.alias is None:
        doubt = f"Their AMIs are not selected by an alias, so Kubernetes {head} replaces them only with a new AMI."
        yield Change(doubt=doubt)
    else:
        drift = f"its AMI is for Kubernetes {running}, and is replaced once the control plane has {head}"
        is_pinned = node_class.alias[1] != _LATEST
        doubt = f"It is assumed that {_describe_images(node_class)} has been published for Kubernetes {head}."
        yield Change(drift, doubt if is_pinned else "")


def _selector_changes(base: NodeClass, head: NodeClass) -> Iterator[Change]:
    if _differ(base.security_groups, head.security_groups):
        if _ids(base.security_groups) and (groups := _ids(head.security_groups)):
            yield Change(f"its node class now selects the security groups {', '.join(sorted(groups))}")
        else:
            yield Change(doubt="All of them drift if the new securityGroupSelectorTerms match other groups.")
    if not set(map(_describe, base.subnets)) <= set(map(_describe, head.subnets)):
        yield Change(doubt="Any of them drifts whose subnet the new subnetSelectorTerms no longer match.")
    if not set(map(_describe, base.reservations)) <= set(map(_describe, head.reservations)):
        yield Change(doubt="Any of them drifts whose capacity reservation is no longer selected.")
    if base.placement_group != head.placement_group:
        yield Change("its node class now selects another placement group")


def _kubelet_version(node: Node) -> str | None:
    """Returns the kubelet's major and minor version, such as "1.34", or None if the Node gives none."""
    major, _, rest = node.kubelet_version.removeprefix("v").partition(".")
    minor = rest.partition(".")[0]
    return f"{major}.{minor}" if major.isdecimal() and minor.isdecimal() and len(major + minor) < 10 else None


def _ids(terms: Sequence[Selector]) -> set[str]:
    """Returns the ids that the terms name, or none unless every term is an id."""
    return {term.id for term in terms} if all(term.id for term in terms) else set()


def _differ(base: Sequence[Selector], head: Sequence[Selector]) -> bool:
    return set(map(_describe, base)) != set(map(_describe, head))


def _describe_images(node_class: NodeClass) -> str:
    if node_class.alias:
        family, release = node_class.alias
        return f"{family.lower()}@{release}"
    return " or ".join(sorted(set(map(_describe, node_class.images))))


def _describe(term: Selector) -> str:
    tags = [f"tag {key}={value}" for key, value in sorted(term.tags.items())]
    owner = f"owner {term.owner}" if term.owner else ""
    return ", ".join(filter(None, (term.id, term.name, term.ssm_parameter, *tags, owner, term.match_criteria)))
