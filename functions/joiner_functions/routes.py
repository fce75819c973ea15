"""The Lambdas, and which events reach each of them. The stack and the sandbox are both built from this module."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from joiner.model import events
from joiner.model.config.cluster import Cluster

Pattern = dict[str, Any]  # an EventBridge event pattern


@dataclass(frozen=True, kw_only=True)
class Function:
    """One Lambda: its size, its Kubernetes identity, and what wakes it."""

    memory_mb: int
    timeout_seconds: int
    kubernetes_group: str | None  # as bound in joiner/kube/rbac.yaml; None if the Lambda never calls Kubernetes
    detail_types: tuple[str, ...] = ()  # the events on the cluster's bus that wake the Lambda
    on_tick: bool = False  # whether the Lambda also runs every minute


class Rule(NamedTuple):
    """An EventBridge rule on the cluster's bus, and the name of the Lambda that it targets."""

    pattern: Pattern
    function: str


_EC2_WARNINGS = (events.SPOT_WARNING, events.REBALANCE, events.RESERVATION_WARNING)
_FROM_EC2 = (*_EC2_WARNINGS, events.STATE_CHANGE)
_ENDING_STATES = ["stopping", "stopped", "shutting-down", "terminated"]
_NOT_REPLAYED = {"replay-name": [{"exists": False}]}

FUNCTIONS = {
    "provision": Function(
        memory_mb=2048,
        timeout_seconds=180,
        kubernetes_group="joiner",
        detail_types=(events.PODS_UNSCHEDULABLE, events.NODES_JOINING, events.PROVISION_REQUESTED),
        on_tick=True,
    ),
    "interrupt": Function(
        memory_mb=512, timeout_seconds=240, kubernetes_group="joiner", detail_types=(*_FROM_EC2, events.HEALTH)
    ),
    "consolidate": Function(
        memory_mb=2048,
        timeout_seconds=300,
        kubernetes_group="joiner",
        detail_types=(events.NODES_DELETED, events.CONSOLIDATE_REQUESTED, events.BUDGET_WINDOW),
        on_tick=True,
    ),
    "watch": Function(memory_mb=256, timeout_seconds=90, kubernetes_group="joiner-watch", on_tick=True),
    "audit": Function(memory_mb=256, timeout_seconds=30, kubernetes_group=None),
    "setup": Function(memory_mb=512, timeout_seconds=600, kubernetes_group="joiner"),
    "export": Function(memory_mb=1024, timeout_seconds=55, kubernetes_group=None, on_tick=True),
}

# The payload of a daily invocation that does nothing. After 14 idle days, Lambda takes the network interfaces from a
# function in a VPC, and fails the function's next invocation.
KEEP_ACTIVE = {"keepActive": True}

# The events that are forwarded from the account's default bus to the cluster's bus, by rule name. Each cluster has a
# bus of its own, so that a replay cannot reach anyone else's rules.
FORWARDED: dict[str, Pattern] = {
    "SpotWarnings": {"source": ["aws.ec2"], "detail-type": list(_EC2_WARNINGS), **_NOT_REPLAYED},
    "ScheduledChanges": {
        "source": ["aws.health"],
        "detail-type": [events.HEALTH],
        "detail": {"service": ["EC2"], "eventTypeCategory": ["scheduledChange"]},
        **_NOT_REPLAYED,
    },
    "StateChanges": {
        "source": ["aws.ec2"],
        "detail-type": [events.STATE_CHANGE],
        "detail": {"state": _ENDING_STATES},
        **_NOT_REPLAYED,
    },
}

# The CloudWatch Logs filter for the audit Lambda: kube-scheduler's writes of pod status, and every write of a Node.
AUDIT_FILTER = (
    '{ ($.objectRef.resource = "pods" && $.objectRef.subresource = "status"'
    ' && $.user.username = "system:kube-scheduler")'
    ' || ($.objectRef.resource = "nodes"'
    ' && ($.verb = "create" || $.verb = "patch" || $.verb = "update" || $.verb = "delete")) }'
)


def source_of(detail_type: str) -> str:
    """Returns the EventBridge source that events of this detail-type come from."""
    if detail_type in _FROM_EC2:
        return "aws.ec2"
    if detail_type == events.HEALTH:
        return "aws.health"
    return events.SOURCE


def deployed_functions(cluster: Cluster) -> dict[str, Function]:
    """Returns the Lambdas of a cluster's stack. It has export only if the Cluster names a receiver."""
    return {name: function for name, function in FUNCTIONS.items() if name != "export" or cluster.deployment.otlp}


def functions_on_tick(cluster: Cluster) -> list[str]:
    """Returns the Lambdas that run every minute. Watch does so only if it is among the Cluster's `triggers`."""
    on_tick = [name for name, function in deployed_functions(cluster).items() if function.on_tick]
    return [name for name in on_tick if name != "watch" or name in cluster.triggers]


def functions_that_may_idle(triggers: Iterable[str]) -> list[str]:
    """Returns the Lambdas that are in use but on no tick. Audit is in use only if it is among the `triggers`."""
    off_tick = [name for name, function in FUNCTIONS.items() if not function.on_tick]
    return [name for name in off_tick if name != "audit" or name in triggers]


def accepted_by(name: str) -> set[tuple[str, str]]:
    """Returns the pairs of source and detail-type that the named Lambda handles."""
    function = FUNCTIONS[name]
    accepted = {(source_of(detail_type), detail_type) for detail_type in function.detail_types}
    if function.on_tick:
        accepted.add(("aws.events", events.TICK))
    return accepted


def _rules() -> dict[str, Rule]:
    rules = {}
    for name, function in FUNCTIONS.items():
        if function.detail_types:
            sources = sorted(set(map(source_of, function.detail_types)))
            pattern = {"source": sources, "detail-type": list(function.detail_types), **_NOT_REPLAYED}
            rules[name.capitalize()] = Rule(pattern, name)
    # Each matching event costs an invocation, out of a concurrency quota that launches need too.
    decisions = {"source": [events.SOURCE], "detail-type": [events.DECISION]}
    rules["Replay"] = Rule({**decisions, "replay-name": [{"exists": True}]}, "provision")
    return rules


# The rules on the cluster's bus, by name. Only Replay matches replayed events, and provision acts on none of them.
RULES = _rules()
