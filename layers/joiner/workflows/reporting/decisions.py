"""Saving each pass that acts, and planning it again when its event is replayed."""

import re
from functools import partial

import msgspec

from joiner.aws.clients import AwsError
from joiner.model import events
from joiner.model.decisions import Decision
from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import outcomes
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime

_LISTED = 20
_SHADOW_REPEAT_SECONDS = 3600


def publish(runtime: Runtime, function: str, snapshot: Snapshot, plan: Plan, is_shadow: bool = False) -> None:
    """Call it after acting, and outside the lease: a large snapshot takes a while, and losing one loses no pod."""
    outcome = outcomes.outcome_of(function, snapshot, plan)
    if not (outcome.launch or outcome.remove):
        return
    decision = Decision(function, outcome, snapshot, any(command.saving is not None for command in plan.commands))
    try:
        if is_shadow:  # which comes to the same decision on every pass
            runtime.cache.get(outcome, _SHADOW_REPEAT_SECONDS, partial(_save, runtime, decision))
        else:
            _save(runtime, decision)
    except AwsError as error:
        runtime.telemetry.warning("Decision not saved", error=str(error))


def replay(runtime: Runtime, event: events.Event) -> None:
    """Reads a snapshot and writes a report. It touches neither EC2, the cluster nor the table."""
    key, name = event.detail.get("snapshot"), event.replay_name or ""
    if not (isinstance(key, str) and bucket.SNAPSHOT_KEY.fullmatch(key) and re.fullmatch(r"[\w.-]{1,64}", name)):
        raise events.MalformedEventError("detail.snapshot or replay-name is not one that Joiner makes")
    if decision := bucket.read_decision(runtime.aws, runtime.settings.bucket, key):
        bucket.write_rerun(runtime.aws, runtime.settings.bucket, name, key, outcomes.rerun(decision, decision.snapshot))


def _save(runtime: Runtime, decision: Decision) -> None:
    key, outcome = bucket.write_decision(runtime.aws, runtime.settings.bucket, decision), decision.outcome
    brief = msgspec.to_builtins(outcome) | {"launch": outcome.launch[:_LISTED], "remove": outcome.remove[:_LISTED]}
    counts = {"launches": len(outcome.launch), "removals": len(outcome.remove)}
    runtime.publish({events.DECISION: {"function": decision.function, "snapshot": key, **counts, **brief}})
