"""The entries of `joiner history`: what happened to each node, and why.

An entry is written in the same transaction as the record that it reports on, so no crash can lose it.
"""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s.gangs import GangRef
from joiner.model.records.disruptions import Disruption
from joiner.model.records.node_claims import NodeClaim, Purpose

HISTORY_DAYS = 30


class HistoryEvent(StrEnum):
    """What happened to a node. The values are stored, and users see them."""

    LAUNCHED = "Launched"
    STARTED = "Started"  # it was on standby
    ADOPTED = "Adopted"  # taken over from Karpenter
    RECOVERED = "Recovered"  # its NodeClaim was missing, and was rebuilt from the instance's tags
    INTERRUPTED = "Interrupted"  # EC2, or a failure of the node, began its removal
    REMOVED = "Removed"
    CALLED_OFF = "CalledOff"  # a disruption was cancelled, so the node stayed
    EVICTED = "Evicted"  # some pods were evicted, and the node stayed


class HistoryEntry(Struct, frozen=True, omit_defaults=True):
    """One thing that happened to one node. It holds only what was known at the time, so a launch has no node name."""

    at: float
    event: HistoryEvent
    instance_id: str
    pool: str
    reason: str  # a Reason for disruption, or the reason of a Purpose
    detail: str = ""  # the same, in words
    node: str = ""
    pods: tuple[str, ...] = ()  # each as "namespace/name"
    offering: Offering | None = None
    began_at: float | None = None  # when the disruption that this entry ends began
    created_at: float | None = None  # of a removed node
    is_standby: bool = False  # whether it was launched for standby, or removed from there
    gang: GangRef | None = None  # the gang that it was launched for


def launched(claim: NodeClaim, purpose: Purpose, now: float) -> HistoryEntry:
    """Returns the entry for a NodeClaim that has just got its instance."""
    return HistoryEntry(
        now,
        HistoryEvent.LAUNCHED,
        claim.instance_id,
        claim.pool,
        purpose.reason,
        purpose.detail,
        pods=purpose.pods,
        offering=claim.offering,
        is_standby=claim.is_standby,
        gang=claim.gang,
    )


def started(claim: NodeClaim, now: float) -> HistoryEntry:
    """Returns the entry for a standby node that EC2 has just started."""
    return replace(launched(claim, claim.purpose or Purpose("Pending"), now), event=HistoryEvent.STARTED)


def rebuilt(claim: NodeClaim, is_adopted: bool, now: float) -> HistoryEntry:
    """Returns the entry for a NodeClaim that was made from an instance's tags."""
    if is_adopted:
        event, detail = HistoryEvent.ADOPTED, "joiner adopt took it over from Karpenter"
    else:
        event, detail = HistoryEvent.RECOVERED, "the table had no record of it"
    return HistoryEntry(now, event, claim.instance_id, claim.pool, event.value, detail, offering=claim.offering)


def interruptions(disruption: Disruption) -> list[HistoryEntry]:
    """Returns the entry for a new disruption, if EC2 or a failure has caused it."""
    rules = disruption.reason.rules
    if not (rules.forced or rules.scheduled_by_ec2):
        return []
    target = disruption.target
    return [
        HistoryEntry(
            disruption.started_at,
            HistoryEvent.INTERRUPTED,
            target.instance_id,
            target.pool,
            disruption.reason.value,
            disruption.detail,
            target.node,
        )
    ]


def removed(disruption: Disruption, claim: NodeClaim | None, now: float) -> HistoryEntry:
    return _ended(disruption, HistoryEvent.REMOVED, disruption.detail, now, claim)


def called_off(disruption: Disruption, why: str, now: float) -> HistoryEntry:
    return _ended(disruption, HistoryEvent.CALLED_OFF, why, now)


def evicted(disruption: Disruption, now: float) -> HistoryEntry:
    return _ended(disruption, HistoryEvent.EVICTED, disruption.detail, now)


def _ended(
    disruption: Disruption, event: HistoryEvent, detail: str, now: float, claim: NodeClaim | None = None
) -> HistoryEntry:
    target = disruption.target
    return HistoryEntry(
        now,
        event,
        target.instance_id,
        target.pool,
        disruption.reason.value,
        detail,
        target.node,
        disruption.pods,
        claim.offering if claim else None,
        began_at=disruption.started_at,
        created_at=claim.created_at if claim and claim.created_at else None,
        is_standby=bool(claim and claim.is_standby),
    )
