"""The watch trigger: watches unbound pods and nodes until the next tick's invocation has taken over."""

import queue
import threading
from collections.abc import Callable
from http import HTTPStatus

from joiner.kube import api, watches, wire
from joiner.kube.parsing import parse_object
from joiner.kube.transport import KubeError, Stream
from joiner.kube.watches import WatchEndedError
from joiner.model.k8s import labels
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.triggers.coalescer import Coalescer, Signal, node_signal, pod_signal

WATCH_SECONDS = 62  # ticks are a minute apart; the rest is overlap
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 1

_SignalReader = Callable[[wire.WatchEvent], Signal | None]
_Inbox = queue.SimpleQueue[Signal | KubeError]  # from the watches' threads: signals, and why a watch has ended


def run(runtime: Runtime) -> None:
    """Publishes events for about a minute, and starts the watches again whenever they break."""
    until = runtime.clock.now() + WATCH_SECONDS
    coalescer = Coalescer("watch")
    while True:
        try:
            _list_and_watch(runtime, coalescer, until)
            break
        except KubeError as error:
            # The API server drops watchers, for instance when it is replaced. Listing again loses nothing.
            log = runtime.telemetry.info if isinstance(error, WatchEndedError) else runtime.telemetry.warning
            log("Watch broken", error=str(error))
            wait = max(error.retry_after, _RETRY_SECONDS)
            if runtime.clock.now() + wait >= until:
                if isinstance(error, WatchEndedError) or error.is_busy or error.status == HTTPStatus.GONE:
                    break  # the next tick's invocation takes over
                raise
            runtime.clock.sleep(wait)
    runtime.publish(coalescer.take(runtime.clock.now(), everything=True))


def _list_and_watch(runtime: Runtime, coalescer: Coalescer, until: float) -> None:
    """Lists pods and nodes, then watches both and publishes events. Raises KubeError if a watch ends before `until`."""
    pods_version = _list_unbound_pods(runtime, coalescer)
    nodes_version = _list_uninitialized_nodes(runtime, coalescer)
    watched: tuple[tuple[str, dict[str, str], str, _SignalReader], ...] = (
        (api.PODS, api.UNBOUND, pods_version, _signal_of_pod_change),
        (api.NODES, {}, nodes_version, _signal_of_node_change),
    )
    inbox = _Inbox()
    streams = []
    try:
        for path, query, version, read_signal in watched:
            stream = watches.start(runtime.transport, path, query, version)
            streams.append(stream)
            threading.Thread(target=_forward_signals, args=(stream, read_signal, inbox), daemon=True).start()
        runtime.telemetry.info("Watching")
        while (now := runtime.clock.now()) < until:
            runtime.publish(coalescer.take(now))
            _receive(inbox, coalescer)
    finally:
        for stream in streams:
            stream.close()


def _list_unbound_pods(runtime: Runtime, coalescer: Coalescer) -> str:
    """Adds the unbound pods' signals to the coalescer, and returns the resourceVersion to watch from."""
    version = ""
    for page in runtime.kube.pages(api.PODS, wire.Pod, api.UNBOUND):
        version = page.metadata.resource_version
        for pod in page.items:
            coalescer.add(pod_signal(pod))
    return version


def _list_uninitialized_nodes(runtime: Runtime, coalescer: Coalescer) -> str:
    """Adds the uninitialized nodes' signals to the coalescer, and returns the resourceVersion to watch from."""
    version = ""
    for page in runtime.kube.pages(api.NODES, wire.Node, {"labelSelector": f"!{labels.INITIALIZED}"}):
        version = page.metadata.resource_version
        for node in page.items:
            coalescer.add(node_signal(node, deleted=False))
    return version


def _receive(inbox: _Inbox, coalescer: Coalescer) -> None:
    """Waits briefly for one signal, and adds it to the coalescer. Raises the error of a watch that has ended."""
    try:
        received = inbox.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        return
    if isinstance(received, KubeError):
        raise received
    coalescer.add(received)


def _forward_signals(stream: Stream, read_signal: _SignalReader, inbox: _Inbox) -> None:
    """Puts a watch's signals in the inbox, followed by the error that ended the watch.

    Each watch has a thread, because the API server drops a watcher that falls behind.
    """
    try:
        for change in watches.changes(stream):
            if signal := read_signal(change):
                inbox.put(signal)
    except KubeError as error:
        inbox.put(error)


def _signal_of_pod_change(change: wire.WatchEvent) -> Signal | None:
    return None if change.type == "DELETED" else pod_signal(parse_object(bytes(change.object), wire.Pod))


def _signal_of_node_change(change: wire.WatchEvent) -> Signal | None:
    return node_signal(parse_object(bytes(change.object), wire.Node), deleted=change.type == "DELETED")
