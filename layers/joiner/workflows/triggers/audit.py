"""The audit feeder: turns audit records into the events that the watch feeder sends. Records hold whole pods."""

import base64
import gzip
import zlib

import msgspec
from msgspec import Raw, Struct

from joiner.kube import api, wire
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.events import MalformedEventError
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric
from joiner.workflows.triggers.coalescer import Coalescer, Signal, node_signal, pod_signal

_NOTHING = Raw(b"")


class _Data(Struct):
    data: str


class _Envelope(Struct):
    awslogs: _Data


class _LogEvent(Struct):
    message: str


class _Batch(Struct, rename="camel"):
    message_type: str
    log_events: list[_LogEvent]


class _Subject(Struct, frozen=True):
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


class _Status(Struct, frozen=True):
    code: int = 200


class _Record(Struct, rename="camel"):
    verb: str
    object_ref: _Subject = _Subject()
    response_status: _Status = _Status()
    request_object: Raw = _NOTHING
    response_object: Raw = _NOTHING


class _StatusPatch(Struct):
    status: wire.NodeStatus = wire.NodeStatus()


def run(runtime: Runtime, payload: object) -> None:
    batch, coalescer = _unpack(payload), Coalescer("audit")
    if batch.message_type != "DATA_MESSAGE":
        return
    for entry in batch.log_events:
        try:
            coalescer.add(_signal(api.parse(entry.message.encode(), _Record)))
        except KubeError:  # CloudWatch Logs cuts long records short. The rest of the batch still counts.
            runtime.telemetry.warning("Malformed audit record")
            runtime.telemetry.count(Metric.MALFORMED_EVENTS)
    runtime.publish(coalescer.take(runtime.clock.now()))


def _unpack(payload: object) -> _Batch:
    try:
        data = msgspec.convert(payload, _Envelope).awslogs.data
        return msgspec.json.decode(gzip.decompress(base64.b64decode(data)), type=_Batch)
    except (msgspec.DecodeError, ValueError, gzip.BadGzipFile, EOFError, zlib.error):
        raise MalformedEventError("awslogs.data is not a batch from CloudWatch Logs") from None


def _signal(record: _Record) -> Signal | None:
    subject, response = record.object_ref, bytes(record.response_object)
    if record.response_status.code >= 300:
        return None
    if (subject.resource, subject.subresource) == ("pods", "status"):
        # Only the scheduler's first patch has the reason; the resulting pod always does. A huge record has neither.
        unread = (events.PODS_UNSCHEDULABLE, f"{subject.namespace}/{subject.name}")
        return pod_signal(api.parse(response, wire.Pod)) if response else unread
    if subject.resource != "nodes":
        return None
    if record.verb == "delete":
        return events.NODES_DELETED, subject.name
    if response:
        return node_signal(api.parse(response, wire.Node), deleted=False)
    # A kubelet's status patch is logged alone. It is news if more than a heartbeat has changed.
    status = api.parse(bytes(record.request_object) or b"{}", _StatusPatch).status
    is_news = status.allocatable or any(each.type == "Ready" and each.status == "True" for each in status.conditions)
    return (events.NODES_JOINING, subject.name) if is_news else None
