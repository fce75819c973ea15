"""Reading kube-scheduler's own reason for leaving one pod pending. Snapshots omit it, as no plan depends on it."""

from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from joiner.kube.transport import KubeError
from joiner.model.k8s.pods import Pod
from joiner.workflows.runtime.runtime import Runtime

_MAX_LENGTH = 400


class _Condition(Struct, frozen=True):
    type: str
    message: str = ""


class _Status(Struct, frozen=True):
    conditions: tuple[_Condition, ...] = ()


class _Pod(Struct, frozen=True):
    status: _Status = _Status()


class _PodList(Struct, frozen=True):
    items: tuple[_Pod, ...] = ()


def scheduler_message(runtime: Runtime, pod: Pod) -> str:
    """Returns the message of the pod's PodScheduled condition, or "" if it has none or cannot be read."""
    query = urlencode({"fieldSelector": f"metadata.name={pod.name}"})  # Joiner may list pods, but not get them
    try:
        body = runtime.transport.request("GET", f"/api/v1/namespaces/{pod.namespace}/pods?{query}")
        listed = msgspec.json.decode(body, type=_PodList)
    except (KubeError, msgspec.DecodeError) as error:
        runtime.telemetry.warning("Scheduler's message not read", pod=pod.key, error=str(error))
        return ""
    conditions = (condition for item in listed.items for condition in item.status.conditions)
    return next((condition.message[:_MAX_LENGTH] for condition in conditions if condition.type == "PodScheduled"), "")
