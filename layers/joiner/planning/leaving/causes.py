"""Why a node is to be replaced at any price: its pool or zone is going, or it is expired, at risk or drifted."""

from collections.abc import Iterator

from joiner.model.clock import rfc3339
from joiner.model.config import fingerprints
from joiner.model.config.cluster import Mode
from joiner.model.k8s import labels
from joiner.model.node_template import Blueprint
from joiner.model.plan import Removal
from joiner.model.records import backoffs
from joiner.model.records.reasons import Reason
from joiner.planning.leaving import crowding
from joiner.planning.leaving.candidates import Candidate


def cause_of(candidate: Candidate) -> Removal | None:
    snapshot, claim, name = candidate.snapshot, candidate.claim, candidate.node.name
    if claim.pool not in snapshot.blueprints:
        detail = f"its pool {claim.pool} has been removed" if snapshot.pools else "Joiner is being uninstalled"
        return Removal(name, claim.id, Reason.POOL_REMOVED, detail)
    if snapshot.cluster.mode_of(claim.pool) is Mode.HAND_BACK:
        return Removal(name, claim.id, Reason.HANDED_BACK, f"pool {claim.pool} is being handed back")
    if claim.pool in snapshot.asleep:
        return Removal(name, claim.id, Reason.ASLEEP, f"pool {claim.pool} is asleep")
    if why := snapshot.left_zones.get(candidate.node.labels.get(labels.ZONE, "")):
        return Removal(name, claim.id, Reason.LEAVING_ZONE, why)
    if (moment := expires_at(candidate)) is not None and snapshot.now >= moment:
        detail = f"it expired at {rfc3339(moment)}"
        return Removal(name, claim.id, Reason.EXPIRED, detail, snapshot.cluster.forceful_expiry)
    if backoffs.at_risk_id(claim.instance_id) in snapshot.barred:
        return Removal(name, claim.id, Reason.REBALANCE, "EC2 expects to reclaim it soon")
    found = drifts(candidate, snapshot.blueprints[claim.pool])
    drift = next((words for key, words in found if key not in candidate.node.excused), None)
    return Removal(name, claim.id, Reason.DRIFTED, f"it has drifted: {drift}") if drift else None


def expires_at(candidate: Candidate) -> float | None:
    """A Node in a file may have no age."""
    lifetime = candidate.pool.expire_after if candidate.pool else None
    return candidate.claim.created_at + lifetime if lifetime is not None and candidate.claim.created_at else None


def drifts(candidate: Candidate, blueprint: Blueprint) -> Iterator[tuple[str, str]]:
    """Each as a key and in words. Adopted Nodes store the keys, so their form must not change."""
    claim, own = candidate.claim, candidate.node.labels
    if changed := fingerprints.changed_fields(claim.fingerprint, blueprint.fingerprint):
        yield "manifests", f"{', '.join(changed)} changed in pool {claim.pool} or its node class"
    kind = candidate.snapshot.catalog.types.get(own.get(labels.INSTANCE_TYPE, ""))
    # A Node written by hand leaves out most of its labels, which is no drift.
    described = (kind.labels() if kind else {}) | own
    for each in blueprint.requirements:
        is_of_type = kind and each.key in labels.DERIVED and each.key.startswith(labels.INSTANCE)
        is_known = each.key in described or is_of_type or (each.key not in labels.WELL_KNOWN and claim.fingerprint)
        if is_known and not each.allows(described.get(each.key)):
            key = f"{each.key}={each.operator}:{','.join(sorted(each.values))}"
            yield key, f"pool {claim.pool} now requires {each}"
    if crowding.is_too_small(candidate, blueprint):
        yield "daemons", f"even if empty, it would be too small for {crowding.waiting_on(candidate)[0].key}"
    resolved = blueprint.resolved
    if resolved.problem or claim.created_at >= resolved.read_at:
        return
    is_ahead = claim.image in resolved.young_images  # a minimum age rolls nothing back
    if kind and claim.image and (image := blueprint.image(kind)) and image.id != claim.image and not is_ahead:
        yield f"image={image.id}", f"its image is {claim.image}, and its node class now selects {image.id}"
    if claim.subnet and claim.subnet not in (subnet.id for subnet in resolved.subnets):
        yield "subnet", f"its node class no longer selects its subnet, {claim.subnet}"
    if claim.security_groups and claim.security_groups != resolved.security_groups:
        groups = resolved.security_groups
        yield f"groups={','.join(groups)}", f"its node class now selects the security groups {', '.join(groups)}"
    if claim.offering and claim.offering.reservation and not blueprint.reservation(claim.offering):
        yield "reservation", f"its node class no longer selects its reservation, {claim.offering.reservation}"
    if own.get(labels.PLACEMENT_GROUP) != (group := resolved.placement_group.id if resolved.placement_group else None):
        yield f"placement={group or ''}", "its node class now selects another placement group"
