"""The next step of a disruption, as a pure function of its record and of what is on its nodes."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct

from joiner.model.claims import ClaimPhase
from joiner.model.disruptions import SETTLE_SECONDS, Disruption, Phase
from joiner.model.nodes import Node
from joiner.model.pods import Pod
from joiner.model.taints import DISRUPTED

_CRITICAL_PRIORITY = 2_000_000_000  # system-cluster-critical and above
_FORCE_MARGIN_SECONDS = 5  # a forced delete goes out this early, as steps are seconds apart


class Action(Enum):
    TAINT = auto()
    WAIT = auto()
    START_DRAINING = auto()
    REMOVE_PODS = auto()
    ABANDON = auto()
    RELEASE = auto()
    ENTER_GATE = auto()
    TERMINATE = auto()


class Step(Struct, frozen=True):
    action: Action
    evict: tuple[Pod, ...] = ()
    delete: tuple[Pod, ...] = ()  # past any PodDisruptionBudget, but with their grace period
    reason: str = ""


def next_step(
    disruption: Disruption, nodes: Sequence[Node], pods: Sequence[Pod], claims: Mapping[str, ClaimPhase], now: float
) -> Step:
    """`nodes` are the targets that exist, `pods` those bound to them, and `claims` the replacements that exist."""
    if disruption.phase is Phase.ABANDONED:
        return Step(Action.RELEASE)
    if disruption.phase is Phase.TERMINATING:
        return Step(Action.TERMINATE)
    live = [pod for pod in pods if pod.holds_node(now)]
    if live and disruption.reason.needs_empty:
        return Step(Action.ABANDON, reason=f"{live[0].key} arrived")
    if disruption.tainted_at is None or not all(node.has_taint(DISRUPTED) for node in nodes):
        return Step(Action.TAINT)
    if disruption.phase is Phase.REPLACING:
        return _await_replacements(disruption, claims)
    return _drain(disruption, disruption.tainted_at, live, now)


def _await_replacements(disruption: Disruption, claims: Mapping[str, ClaimPhase]) -> Step:
    phases = [claims.get(claim) for claim in disruption.replacements]
    if disruption.reason.forced or all(phase is ClaimPhase.READY for phase in phases):
        return Step(Action.START_DRAINING)
    return Step(Action.ABANDON, reason="a replacement was lost") if None in phases else Step(Action.WAIT)


def _drain(disruption: Disruption, tainted_at: float, live: list[Pod], now: float) -> Step:
    running = [pod for pod in live if pod.deleted_by is None]
    if disruption.is_past_forced_deadline(now):
        # Deleting lets their controllers replace them at once. Pods that keep arriving must not hold the node for ever.
        if running and now < max(disruption.deadline, tainted_at) + SETTLE_SECONDS:
            return Step(Action.REMOVE_PODS, delete=tuple(running))
        return Step(Action.ENTER_GATE)
    if not live:
        return Step(Action.ENTER_GATE if now >= tainted_at + SETTLE_SECONDS else Action.WAIT)

    last_call = disruption.deadline - _FORCE_MARGIN_SECONDS
    delete = [pod for pod in running if disruption.reason.forced and now >= last_call - pod.grace_seconds]
    # A pod that tolerates the taint could be scheduled straight back, so evicting it gains nothing.
    movable = [pod for pod in live if not pod.shape.tolerates([DISRUPTED])]
    wave = [pod for pod in movable if pod.priority < _CRITICAL_PRIORITY] or movable
    evict = [pod for pod in wave if pod.deleted_by is None and not pod.do_not_disrupt and pod not in delete]
    return Step(Action.REMOVE_PODS, tuple(evict), tuple(delete)) if evict or delete else Step(Action.WAIT)
