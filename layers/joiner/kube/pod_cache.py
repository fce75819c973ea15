"""The pods that a warm function keeps between passes, so that it reads only what has changed, as an informer does.

A Lambda is frozen between invocations, and cannot keep a watch open. So each read starts a watch from the last
resourceVersion that it has seen, applies the changes that the API server replays, and closes the watch again.
"""

import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

from joiner.kube import decode, watches, wire
from joiner.kube.api import PODS, UNBOUND, KubeApi
from joiner.kube.parsing import parse_object
from joiner.kube.transport import KubeError, Stream, Transport
from joiner.model.k8s.pods import Pod

MIN_PODS = 500  # up to one page, a list takes less time than the wait below
_QUIET_SECONDS = 0.1  # the API server does not mark the end of the replay, so this much silence stands for it
_QUIET_PERIODS = 10  # how many of those a watch may take to catch up

_Inbox = queue.SimpleQueue[wire.WatchEvent | KubeError]


class _Contents(NamedTuple):
    pods: dict[str, Pod]  # by "namespace/name"
    version: str


class PodCache:
    """The cluster's pods as of one resourceVersion. Any failure to bring them up to date leaves the cache empty."""

    def __init__(self) -> None:
        self._contents: _Contents | None = None

    def list_all(self, kube: KubeApi) -> list[Pod]:
        """Returns every pod from a consistent list, and keeps them if the cluster is large."""
        self._contents = None  # so that two copies are not in memory at once
        pods, version = kube.pods_and_version({})
        if len(pods) > MIN_PODS:
            self._contents = _Contents({pod.key: pod for pod in pods}, version)
        return pods

    def catch_up(self, transport: Transport, keep_alive: Callable[[], None]) -> list[Pod] | None:
        """Returns every pod in the order of a list, or None if the cache is empty. Raises KubeError if a watch fails.

        The unbound pods are checked against a consistent list of those alone. A watch sends changes in order, so
        nothing that happened before an unbound pod's latest change is missing. A later change to a bound pod can be,
        if the API server is slow to send it. So no removal and no binding may rest on the result.
        """
        contents, self._contents = self._contents, None
        if contents is None:
            return None
        inbox = _Inbox()
        stream = watches.start(transport, PODS, {}, contents.version)
        try:
            threading.Thread(target=_forward, args=(stream, inbox), daemon=True).start()
            unbound, version = KubeApi(transport, keep_alive).pods_and_version(UNBOUND)
            contents = _apply_changes(
                contents, inbox, _Contents({pod.key: pod for pod in unbound}, version), keep_alive
            )
        finally:
            stream.close()
        pods = [contents.pods[key] for key in sorted(contents.pods)]
        self._contents = contents
        return pods


def _apply_changes(contents: _Contents, inbox: _Inbox, unbound: _Contents, keep_alive: Callable[[], None]) -> _Contents:
    """Applies changes until one is as new as the list of unbound pods, or the watch is quiet and agrees with it."""
    pods, version = contents
    quiet_periods = 0
    while int(version) < int(unbound.version):
        try:
            change = inbox.get(timeout=_QUIET_SECONDS)
        except queue.Empty:
            if {key: pod for key, pod in pods.items() if not pod.node} == unbound.pods:
                break
            quiet_periods += 1
            if quiet_periods == _QUIET_PERIODS:
                raise KubeError(0, "the watch of pods lags behind a list") from None
            continue
        if isinstance(change, KubeError):
            raise change
        source = parse_object(bytes(change.object), wire.Pod)
        pod, version = decode.pod(source), source.metadata.resource_version
        if change.type == "DELETED":
            pods.pop(pod.key, None)
        else:
            pods[pod.key] = pod
        keep_alive()
    return _Contents(pods, version)


def _forward(stream: Stream, inbox: _Inbox) -> None:
    """Puts a watch's changes in the inbox, followed by the error that ended the watch."""
    try:
        for change in watches.changes(stream):
            inbox.put(change)
    except KubeError as error:
        inbox.put(error)
