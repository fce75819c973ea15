"""The functions, and which events reach each. The stack and the sandbox are both built from this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from joiner.model import events

Pattern = dict[str, Any]


@dataclass(frozen=True)
class Function:
    memory_mb: int
    timeout_seconds: int
    kubernetes_group: str | None  # as bound in joiner/kube/rbac.yaml
    kinds: tuple[str, ...] = ()  # of the events on the cluster's bus that wake it
    on_tick: bool = False


_WARNINGS = (events.SPOT_WARNING, events.REBALANCE, events.RESERVATION_WARNING)
_FROM_EC2 = (*_WARNINGS, events.STATE_CHANGE)


def source_of(kind: str) -> str:
    return "aws.ec2" if kind in _FROM_EC2 else "aws.health" if kind == events.HEALTH else events.SOURCE


FUNCTIONS = {
    "provision": Function(
        2048,
        180,
        "joiner",
        (events.PODS_UNSCHEDULABLE, events.NODES_JOINING, events.PROVISION_REQUESTED),
        on_tick=True,
    ),
    "interrupt": Function(512, 240, "joiner", (*_FROM_EC2, events.HEALTH)),
    "consolidate": Function(
        2048,
        300,
        "joiner",
        (events.NODES_DELETED, events.CONSOLIDATE_REQUESTED, events.BUDGET_WINDOW),
        on_tick=True,
    ),
    "watch": Function(256, 90, "joiner-watch", on_tick=True),
    "audit": Function(256, 30, None),
    "setup": Function(512, 600, "joiner"),
}

_LIVE = {"replay-name": [{"exists": False}]}
_ENDING_STATES = ["stopping", "stopped", "shutting-down", "terminated"]

# From the account's default bus to the cluster's own, so that a replay cannot reach anyone else's rules.
FORWARDED: dict[str, Pattern] = {
    "SpotWarnings": {"source": ["aws.ec2"], "detail-type": list(_WARNINGS), **_LIVE},
    "ScheduledChanges": {
        "source": ["aws.health"],
        "detail-type": [events.HEALTH],
        "detail": {"service": ["EC2"], "eventTypeCategory": ["scheduledChange"]},
        **_LIVE,
    },
    "StateChanges": {
        "source": ["aws.ec2"],
        "detail-type": [events.STATE_CHANGE],
        "detail": {"state": _ENDING_STATES},
        **_LIVE,
    },
}

# On the cluster's bus: each rule's pattern and function. Only Replay takes replayed events, and it acts on none.
RULES: dict[str, tuple[Pattern, str]] = {
    **{
        name.capitalize(): (
            {"source": sorted(set(map(source_of, function.kinds))), "detail-type": list(function.kinds), **_LIVE},
            name,
        )
        for name, function in FUNCTIONS.items()
        if function.kinds
    },
    "Replay": ({"replay-name": [{"exists": True}]}, "provision"),
}

AUDIT_FILTER = (
    '{ ($.objectRef.resource = "pods" && $.objectRef.subresource = "status"'
    ' && $.user.username = "system:kube-scheduler")'
    ' || ($.objectRef.resource = "nodes"'
    ' && ($.verb = "create" || $.verb = "patch" || $.verb = "update" || $.verb = "delete")) }'
)


def ticked(triggers: Iterable[str]) -> list[str]:
    return [name for name, function in FUNCTIONS.items() if function.on_tick and (name != "watch" or name in triggers)]


def accepted_by(name: str) -> set[tuple[str, str]]:
    function = FUNCTIONS[name]
    return {(source_of(kind), kind) for kind in function.kinds} | (
        {("aws.events", events.TICK)} if function.on_tick else set()
    )
