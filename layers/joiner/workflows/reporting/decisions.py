"""Saving each pass that acts as a decision, and planning the decision again when its event is replayed."""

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

_MAX_LISTED_NODES = 20  # in a Decision event, for launches and for removals
_SHADOW_REPEAT_SECONDS = 3600
_REPLAY_NAME = re.compile(r"[\w.-]{1,64}")


def publish(runtime: Runtime, function: str, snapshot: Snapshot, plan: Plan, is_shadow: bool = False) -> None:
    """Saves the snapshot of a plan that launches or removes nodes, and publishes a Decision event for it.

    A large snapshot takes a while to save. So provision, whose pods are waiting, calls this only after it has acted.
    """
    outcome = outcomes.outcome_of(function, snapshot, plan)
    if not (outcome.launch or outcome.remove):
        return
    has_searched = any(command.saving is not None for command in plan.commands)
    decision = Decision(function, outcome, snapshot, has_searched)
    try:
        if is_shadow:  # nothing acts on a shadow plan, so every pass comes to the same decision
            runtime.cooldowns.once(outcome, _SHADOW_REPEAT_SECONDS, partial(_save, runtime, decision))
        else:
            _save(runtime, decision)
    except AwsError as error:
        runtime.telemetry.warning("Decision not saved", error=str(error))


def replay(runtime: Runtime, event: events.Event) -> None:
    """Plans a replayed Decision again, and writes a report. Touches neither EC2, the cluster nor the table."""
    key = event.detail.get("snapshot")
    replay_name = event.replay_name or ""
    # Both become part of an S3 key.
    if not (isinstance(key, str) and bucket.SNAPSHOT_KEY.fullmatch(key) and _REPLAY_NAME.fullmatch(replay_name)):
        raise events.MalformedEventError("detail.snapshot or replay-name is not one that Joiner makes")
    if decision := bucket.read_decision(runtime.aws, runtime.settings.bucket, key):
        rerun = outcomes.rerun(decision, decision.snapshot)
        bucket.write_rerun(runtime.aws, runtime.settings.bucket, replay_name, key, rerun)


def _save(runtime: Runtime, decision: Decision) -> None:
    key = bucket.write_decision(runtime.aws, runtime.settings.bucket, decision)
    outcome = decision.outcome
    detail = {
        "function": decision.function,
        "snapshot": key,
        "launches": len(outcome.launch),
        "removals": len(outcome.remove),
        **msgspec.to_builtins(outcome),
        "launch": outcome.launch[:_MAX_LISTED_NODES],
        "remove": outcome.remove[:_MAX_LISTED_NODES],
    }
    runtime.publish({events.DECISION: detail})
