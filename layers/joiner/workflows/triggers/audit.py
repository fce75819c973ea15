"""The audit trigger: turns records of the EKS audit log into the same events that the watch trigger publishes.

A record can hold a whole pod, with its secrets, so no record is ever logged.
"""

import base64
import gzip
import zlib

import msgspec
from msgspec import Raw, Struct

from joiner.kube import api, wire
from joiner.kube.parsing import parse_object
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.events import MalformedEventError
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric
from joiner.workflows.triggers.coalescer import Coalescer, Signal, node_signal, pod_signal

_NOTHING = Raw(b"")


class _AwsLogs(Struct):
    data: str  # a _Batch, gzipped and in base64


class _Payload(Struct):
    """What a CloudWatch Logs subscription sends to a Lambda."""

    awslogs: _AwsLogs


class _LogEvent(Struct):
    message: str  # an _AuditRecord, as JSON


class _Batch(Struct, rename="camel"):
    message_type: str
    log_events: list[_LogEvent]


class _ObjectRef(Struct, frozen=True):
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


class _ResponseStatus(Struct, frozen=True):
    code: int = 200


class _AuditRecord(Struct, rename="camel"):
    """A Kubernetes audit event. Its objects stay undecoded until their kind is known."""

    verb: str
    object_ref: _ObjectRef = _ObjectRef()
    response_status: _ResponseStatus = _ResponseStatus()
    request_object: Raw = _NOTHING
    response_object: Raw = _NOTHING


class _NodeStatusPatch(Struct):
    status: wire.NodeStatus = wire.NodeStatus()


def run(runtime: Runtime, payload: object) -> None:
    """Publishes the events for one batch of audit records."""
    batch = _unpack(payload)
    if batch.message_type != "DATA_MESSAGE":  # such as CloudWatch Logs' check that the Lambda can be reached
        return
    coalescer = Coalescer("audit")
    for log_event in batch.log_events:
        try:
            record = api.parse(log_event.message.encode(), _AuditRecord)
            coalescer.add(_signal_of(record))
        except KubeError:  # CloudWatch Logs cuts long records short. The rest of the batch still counts.
            runtime.telemetry.warning("Malformed audit record")
            runtime.telemetry.count(Metric.MALFORMED_EVENTS)
    runtime.publish(coalescer.take(runtime.clock.now()))


def _unpack(payload: object) -> _Batch:
    try:
        data = msgspec.convert(payload, _Payload).awslogs.data
        return msgspec.json.decode(gzip.decompress(base64.b64decode(data)), type=_Batch)
    except (msgspec.DecodeError, ValueError, gzip.BadGzipFile, EOFError, zlib.error):
        raise MalformedEventError("awslogs.data is not a batch from CloudWatch Logs") from None


def _signal_of(record: _AuditRecord) -> Signal | None:
    if record.response_status.code >= 300:
        return None
    if record.object_ref.resource == "pods" and record.object_ref.subresource == "status":
        return _signal_of_pod_status(record)
    if record.object_ref.resource == "nodes":
        return _signal_of_node_write(record)
    return None


def _signal_of_pod_status(record: _AuditRecord) -> Signal | None:
    """Judges the pod in the response, as only kube-scheduler's first patch has the reason and the pod always does."""
    if response := bytes(record.response_object):
        return pod_signal(parse_object(response, wire.Pod))
    # A very large record is logged without its objects. The pod may well be unschedulable.
    return Signal(events.PODS_UNSCHEDULABLE, f"{record.object_ref.namespace}/{record.object_ref.name}")


def _signal_of_node_write(record: _AuditRecord) -> Signal | None:
    name = record.object_ref.name
    if record.verb == "delete":
        return Signal(events.NODES_DELETED, name)
    if response := bytes(record.response_object):
        return node_signal(parse_object(response, wire.Node), deleted=False)
    # A kubelet's status patch is logged without the Node. The patch matters if it is more than a heartbeat.
    status = api.parse(bytes(record.request_object) or b"{}", _NodeStatusPatch).status
    has_become_ready = any(condition.type == "Ready" and condition.status == "True" for condition in status.conditions)
    if status.allocatable or has_become_ready:
        return Signal(events.NODES_JOINING, name)
    return None
