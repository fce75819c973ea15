"""Stands in for every node's kubelet: starts the pods that are bound, and finishes their deletion."""

import contextlib
import json
import queue
import threading
from collections.abc import Callable

from joiner.kube.transport import KubeError, Stream
from joiner_sandbox.kube_client import KubeClient, Object
from joiner_sandbox.kubelet.cni import Cni
from joiner_sandbox.kubelet.nodes import timestamp

# Version 0 replays every pod first, so reconnecting loses nothing.
_BOUND_PODS = "/api/v1/pods?watch=1&resourceVersion=0&fieldSelector=spec.nodeName!%3D"
_WORKERS = 2


class PodRunner:
    def __init__(self, client: KubeClient, cni: Cni) -> None:
        self._client = client
        self.cni = cni
        self.becomes_ready: Callable[[Object], bool] = lambda _: True
        self._pods: queue.SimpleQueue[Object | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._stream: Stream | None = None
        # Reading is kept apart from writing, because the API server drops a watcher that falls behind.
        for job in (self._watch, *[self._work] * _WORKERS):
            threading.Thread(target=job, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for _ in range(_WORKERS):
            self._pods.put(None)
        if self._stream:
            self._stream.close()

    def _watch(self) -> None:
        while not self._closed.wait(0.05):
            with contextlib.suppress(KubeError, ValueError):
                self._stream = self._client.transport.stream(_BOUND_PODS)
                for line in self._stream:
                    if (change := json.loads(line))["type"] in ("ADDED", "MODIFIED"):
                        self._pods.put(change["object"])
                    elif change["type"] == "DELETED":
                        self.cni.release(change["object"])

    def _work(self) -> None:
        while (pod := self._pods.get()) and not self._closed.is_set():
            try:
                self._sync(pod)
            except KubeError as error:
                if not 400 <= error.status < 500 and not self._closed.wait(0.1):
                    self._pods.put(pod)

    def _sync(self, pod: Object) -> None:
        metadata = pod["metadata"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if metadata.get("deletionGracePeriodSeconds"):
            self._client.call("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}})
        elif pod["status"]["phase"] == "Pending" and "deletionTimestamp" not in metadata:
            if not self.cni.assign(pod):
                return
            if all(each.get("command") == ["/nonexistent"] for each in pod["spec"]["containers"]):
                self._client.patch(f"{path}/status", {"status": {"phase": "Failed"}})  # no container can start
                return
            ready = str(self.becomes_ready(pod))
            met = ("PodScheduled", "Initialized", "ContainersReady", "Ready")
            running = {"running": {"startedAt": timestamp()}}
            status = {
                "phase": "Running",
                "startTime": timestamp(),
                "conditions": [
                    {"type": kind, "status": ready if "Ready" in kind else "True", "lastTransitionTime": timestamp()}
                    for kind in met
                ],
                "containerStatuses": [
                    {
                        "name": each["name"],
                        "image": each["image"],
                        "imageID": "",
                        "ready": True,
                        "restartCount": 0,
                        "state": running,
                    }
                    for each in pod["spec"]["containers"]
                ],
            }
            self._client.patch(f"{path}/status", {"metadata": {"uid": metadata["uid"]}, "status": status})
        elif self._is_unready_by_mistake(pod):
            own = [c | {"status": "True"} if c["type"] == "Ready" else c for c in pod["status"]["conditions"]]
            version = {"resourceVersion": metadata["resourceVersion"]}
            self._client.patch(f"{path}/status", {"metadata": version, "status": {"conditions": own}})

    def _is_unready_by_mistake(self, pod: Object) -> bool:
        """The node controller can mark a pod unready just as its new node turns Ready."""
        is_marked = (
            pod["status"]["phase"] == "Running" and _is_met(pod, "ContainersReady") and not _is_met(pod, "Ready")
        )
        return is_marked and _is_met(self._client.get(f"/api/v1/nodes/{pod['spec']['nodeName']}"), "Ready")


def _is_met(source: Object, condition: str) -> bool:
    return any(c["type"] == condition and c["status"] == "True" for c in source["status"].get("conditions", ()))
