"""Drift: the ways in which a node differs from what its NodePool and EC2NodeClass would launch now."""

from collections.abc import Iterator
from typing import NamedTuple

from joiner.model.config import fingerprints
from joiner.model.ec2.catalog import InstanceType
from joiner.model.k8s import labels
from joiner.model.node_template import NodeTemplate
from joiner.planning.disruption import daemon_set_fit
from joiner.planning.disruption.candidates import Candidate


class Drift(NamedTuple):
    """One difference between a node and its pool."""

    key: str  # an adopted Node stores the keys that it may ignore, so their form must not change
    description: str


def first_drift(candidate: Candidate) -> Drift | None:
    """Returns the first drift that calls for a replacement. Those that a node had when it was adopted do not."""
    node_template = candidate.snapshot.node_templates.get(candidate.claim.pool)
    found = drifts(candidate, node_template) if node_template else ()
    return next((drift for drift in found if drift.key not in candidate.node.ignored_drift), None)


def drifts(candidate: Candidate, node_template: NodeTemplate) -> Iterator[Drift]:
    """Yields each way in which the node has drifted."""
    claim = candidate.claim
    instance_type = candidate.snapshot.catalog.types.get(candidate.node.labels.get(labels.INSTANCE_TYPE, ""))

    if changed := fingerprints.changed_fields(claim.fingerprint, node_template.fingerprint):
        yield Drift("manifests", f"{', '.join(changed)} changed in pool {claim.pool} or its node class")
    yield from _requirement_drifts(candidate, node_template, instance_type)
    if instance_type and node_template.is_too_slow(instance_type):
        min_speed = node_template.min_cpu_speed
        yield Drift(f"cpu-speed={min_speed:g}", f"it is slower than pool {claim.pool}'s minCpuSpeed of {min_speed:g}")
    if daemon_set_fit.is_too_small(candidate, node_template):
        daemon_pod = daemon_set_fit.pending_daemon_pods(candidate)[0]
        yield Drift("daemons", f"even if empty, it would be too small for {daemon_pod.key}")

    # The resolved selectors and the certificates are cached. A node launched since then may have newer ones.
    resolved = node_template.resolved
    if not resolved.problem and claim.created_at < resolved.read_at:
        if claim.certificates and set(node_template.cluster.certificates) - set(claim.certificates):
            yield Drift("certificates", "the cluster's certificate authority has a new certificate, which it lacks")
        yield from _selector_drifts(candidate, node_template, instance_type)


def _requirement_drifts(
    candidate: Candidate, node_template: NodeTemplate, instance_type: InstanceType | None
) -> Iterator[Drift]:
    """Yields the pool's requirements that the node does not meet.

    A Node written by hand leaves out most labels, and that is no drift. So a missing label counts only if the
    instance type decides it, or if it is a custom label and Joiner launched the node.
    """
    node_labels = (instance_type.labels() if instance_type else {}) | candidate.node.labels
    for requirement in node_template.requirements:
        key = requirement.key
        is_decided_by_type = instance_type and key in labels.DERIVED and key.startswith(labels.INSTANCE_PREFIX)
        was_set_by_joiner = key not in labels.WELL_KNOWN and candidate.claim.fingerprint
        is_known = key in node_labels or is_decided_by_type or was_set_by_joiner
        if is_known and not requirement.allows(node_labels.get(key)):
            values = ",".join(sorted(requirement.values))
            yield Drift(
                f"{key}={requirement.operator}:{values}", f"pool {candidate.claim.pool} now requires {requirement}"
            )


def _selector_drifts(
    candidate: Candidate, node_template: NodeTemplate, instance_type: InstanceType | None
) -> Iterator[Drift]:
    """Yields what the node has that its EC2NodeClass no longer selects in the account."""
    claim, resolved = candidate.claim, node_template.resolved

    image = node_template.image(instance_type) if instance_type and claim.image else None
    runs_newer_image = claim.image in resolved.young_images  # minImageAge rolls nothing back
    if image and image.id != claim.image and not runs_newer_image:
        yield Drift(f"image={image.id}", f"its image is {claim.image}, and its node class now selects {image.id}")

    if claim.subnet and all(subnet.id != claim.subnet for subnet in resolved.subnets):
        yield Drift("subnet", f"its node class no longer selects its subnet, {claim.subnet}")

    groups = resolved.security_groups
    if claim.security_groups and claim.security_groups != groups:
        yield Drift(f"groups={','.join(groups)}", f"its node class now selects the security groups {', '.join(groups)}")

    offering = claim.offering
    if offering and offering.reservation and not node_template.reservation(offering):
        yield Drift("reservation", f"its node class no longer selects its reservation, {offering.reservation}")

    placement_group = resolved.placement_group.id if resolved.placement_group else None
    if candidate.node.labels.get(labels.PLACEMENT_GROUP) != placement_group:
        yield Drift(f"placement={placement_group or ''}", "its node class now selects another placement group")
