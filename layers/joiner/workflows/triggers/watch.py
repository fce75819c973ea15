"""The watch feeder: holds a watch on unbound pods and on nodes until the next tick's has taken over."""

import queue
import threading
from collections.abc import Callable
from urllib.parse import urlencode

from joiner.kube import api, wire
from joiner.kube.transport import KubeError, Stream
from joiner.model.k8s import labels
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.triggers.coalescer import Coalescer, Signal, node_signal, pod_signal

WATCH_SECONDS = 62  # ticks are a minute apart; the rest is overlap
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 1

Reader = Callable[[wire.Change], Signal | None]
_Inbox = queue.SimpleQueue[Signal | KubeError]


class _EndedError(KubeError):
    """The API server closed a watch, which is routine under load."""


def run(runtime: Runtime) -> None:
    until, coalescer = runtime.clock.now() + WATCH_SECONDS, Coalescer("watch")
    while True:
        try:
            _watch(runtime, coalescer, until)
            break
        except KubeError as error:
            # The API server drops watchers, for instance when it is replaced. Listing again loses nothing.
            say = runtime.telemetry.info if isinstance(error, _EndedError) else runtime.telemetry.warning
            say("Watch broken", error=str(error))
            if runtime.clock.now() + _RETRY_SECONDS >= until:
                raise
            runtime.clock.sleep(_RETRY_SECONDS)
    runtime.publish(coalescer.take(runtime.clock.now(), everything=True))


def _watch(runtime: Runtime, coalescer: Coalescer, until: float) -> None:
    pods_version = nodes_version = ""
    for pods in runtime.kube.pages(api.PODS, wire.Pod, api.UNBOUND):
        pods_version = pods.metadata.resource_version
        for pod in pods.items:
            coalescer.add(pod_signal(pod))
    for nodes in runtime.kube.pages(api.NODES, wire.Node, {"labelSelector": f"!{labels.INITIALIZED}"}):
        nodes_version = nodes.metadata.resource_version
        for node in nodes.items:
            coalescer.add(node_signal(node, deleted=False))

    inbox, streams = _Inbox(), []
    try:
        for path, query, reader in (
            (api.PODS, api.UNBOUND | {"resourceVersion": pods_version}, _read_pod),
            (api.NODES, {"resourceVersion": nodes_version}, _read_node),
        ):
            streams.append(runtime.transport.stream(f"{path}?{urlencode(query | {'watch': '1'})}"))
            threading.Thread(target=_follow, args=(streams[-1], reader, inbox), daemon=True).start()
        runtime.telemetry.info("Watching")
        while (now := runtime.clock.now()) < until:
            runtime.publish(coalescer.take(now))
            _receive(inbox, coalescer)
    finally:
        for stream in streams:
            stream.close()


def _receive(inbox: _Inbox, coalescer: Coalescer) -> None:
    try:
        received = inbox.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        return
    if isinstance(received, KubeError):
        raise received
    coalescer.add(received)


def _follow(stream: Stream, reader: Reader, inbox: _Inbox) -> None:
    """On a thread of its own, because the API server drops a watcher that falls behind."""
    ending: KubeError = _EndedError(0, "the watch ended")
    try:
        for line in stream:
            change = api.parse(line, wire.Change)
            if change.type == "ERROR":
                break
            if signal := reader(change):
                inbox.put(signal)
    except KubeError as error:
        ending = error
    finally:
        inbox.put(ending)


def _read_pod(change: wire.Change) -> Signal | None:
    return None if change.type == "DELETED" else pod_signal(api.parse(bytes(change.object), wire.Pod))


def _read_node(change: wire.Change) -> Signal | None:
    return node_signal(api.parse(bytes(change.object), wire.Node), deleted=change.type == "DELETED")
