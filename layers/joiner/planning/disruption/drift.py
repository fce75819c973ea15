"""Drift: the ways in which a node differs from what its NodePool and EC2NodeClass would launch now."""

from collections.abc import Iterator

from joiner.model.config import fingerprints
from joiner.model.k8s import labels
from joiner.model.node_template import NodeTemplate
from joiner.planning.disruption import daemon_set_fit
from joiner.planning.disruption.candidates import Candidate


def drifts(candidate: Candidate, node_template: NodeTemplate) -> Iterator[tuple[str, str]]:
    """Each as a key and in words. Adopted Nodes store the keys, so their form must not change."""
    claim, own = candidate.claim, candidate.node.labels
    if changed := fingerprints.changed_fields(claim.fingerprint, node_template.fingerprint):
        yield "manifests", f"{', '.join(changed)} changed in pool {claim.pool} or its node class"
    kind = candidate.snapshot.catalog.types.get(own.get(labels.INSTANCE_TYPE, ""))
    # A Node written by hand leaves out most of its labels, which is no drift.
    described = (kind.labels() if kind else {}) | own
    for each in node_template.requirements:
        is_of_type = kind and each.key in labels.DERIVED and each.key.startswith(labels.INSTANCE)
        is_known = each.key in described or is_of_type or (each.key not in labels.WELL_KNOWN and claim.fingerprint)
        if is_known and not each.allows(described.get(each.key)):
            key = f"{each.key}={each.operator}:{','.join(sorted(each.values))}"
            yield key, f"pool {claim.pool} now requires {each}"
    if daemon_set_fit.is_too_small(candidate, node_template):
        yield "daemons", f"even if empty, it would be too small for {daemon_set_fit.waiting_on(candidate)[0].key}"
    resolved = node_template.resolved
    if resolved.problem or claim.created_at >= resolved.read_at:
        return
    is_ahead = claim.image in resolved.young_images  # a minimum age rolls nothing back
    if kind and claim.image and (image := node_template.image(kind)) and image.id != claim.image and not is_ahead:
        yield f"image={image.id}", f"its image is {claim.image}, and its node class now selects {image.id}"
    if claim.subnet and claim.subnet not in (subnet.id for subnet in resolved.subnets):
        yield "subnet", f"its node class no longer selects its subnet, {claim.subnet}"
    if claim.security_groups and claim.security_groups != resolved.security_groups:
        groups = resolved.security_groups
        yield f"groups={','.join(groups)}", f"its node class now selects the security groups {', '.join(groups)}"
    if claim.offering and claim.offering.reservation and not node_template.reservation(claim.offering):
        yield "reservation", f"its node class no longer selects its reservation, {claim.offering.reservation}"
    if own.get(labels.PLACEMENT_GROUP) != (group := resolved.placement_group.id if resolved.placement_group else None):
        yield f"placement={group or ''}", "its node class now selects another placement group"
