"""The interrupt workflow: mark the node leaving, ask for its replacement, and drain it. It takes no lease."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner.model import disruptions, events
from joiner.model.claims import SHORTAGE_SECONDS, Unavailable, offering_id
from joiner.model.disruptions import SETTLE_SECONDS, Disruption, Phase, Reason, Target
from joiner.model.nodes import Instance
from joiner.state.table import StaleError
from joiner.workflows import drain
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric

_SPOT_NOTICE_SECONDS = 120
_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 8, 8)

Result = TypeVar("Result")


def run(runtime: Runtime, event: events.Event) -> None:
    instance_id = events.instance_id(event)
    instance = _retrying(runtime, lambda: instances.find(runtime.aws, runtime.settings.cluster, instance_id))
    if instance is None or instance.ownership is None or runtime.settings.shadow:
        return
    # The instance's state now decides, not the notice's: notices can repeat, and arrive out of order.
    if event.kind == events.SPOT_WARNING and instance.alive:
        reason, deadline = Reason.SPOT_INTERRUPTION, event.time.timestamp() + _SPOT_NOTICE_SECONDS
    elif not instance.alive:
        reason, deadline = Reason.INSTANCE_STOPPED, runtime.clock.now()
    else:
        return
    if _retrying(runtime, runtime.table.brake).stops_every_write(runtime.clock.now()):
        runtime.telemetry.warning("Notice ignored while every write is paused", instance=instance_id, reason=reason)
        return
    pool = instance.ownership.pool
    under_way = _retrying(runtime, lambda: _record(runtime, instance, pool, reason, deadline))
    if any(each.phase is not Phase.TERMINATING for each in under_way):
        try:
            runtime.publish({events.PROVISION_REQUESTED: {"instance": instance_id}})
        except AwsError as error:  # the evicted pods will wake provision instead
            runtime.telemetry.warning("Replacement not requested", error=str(error))
    drain.advance(runtime, under_way, stay_until=max(deadline, runtime.clock.now()) + 2 * SETTLE_SECONDS)


def _record(runtime: Runtime, instance: Instance, pool: str, reason: Reason, deadline: float) -> list[Disruption]:
    """The disruptions to carry on with, beginning one if need be."""
    state, now = runtime.table.read(), runtime.clock.now()
    existing = [each for each in state.disruptions if any(t.instance_id == instance.id for t in each.targets)]
    if same := [each for each in existing if each.reason is reason or each.phase is Phase.TERMINATING]:
        return same
    claim = next((claim for claim in state.claims if claim.instance_id == instance.id), None)
    if claim is None and not instance.alive:
        return existing  # the echo of a termination that is already cleared
    if not (name := claim.node if claim else ""):
        name = next((node.name for node in runtime.kube.nodes() if node.instance_id == instance.id), "")
    target = disruptions.target_of(claim, name) if claim else Target(instance.id, pool, instance.launched_at, name)
    disruption = disruptions.begin(reason, target, now, deadline)
    bars = []
    if reason is Reason.SPOT_INTERRUPTION:
        keys = (offering_id(instance.instance_type, instance.zone, instance.capacity_type),)
        bars.append(Unavailable(id=f"{instance.id}/{now:.0f}", keys=keys, reason=reason, until=now + SHORTAGE_SECONDS))
    with contextlib.suppress(StaleError):  # a copy of this notice got there first
        runtime.table.write([disruption, *bars])
        runtime.telemetry.info("Interruption", instance=instance.id, node=name, reason=reason)
        runtime.telemetry.count(Metric.INTERRUPTIONS)
    return [disruption]


def _retrying(runtime: Runtime, attempt: Callable[[], Result]) -> Result:
    """Lambda's own retries come after one minute and two, which is too late for a spot warning."""
    for pause in _RETRY_SECONDS:
        try:
            return attempt()
        except (AwsError, KubeError) as error:
            runtime.telemetry.warning("Retrying", error=str(error))
            runtime.clock.sleep(pause)
    return attempt()
