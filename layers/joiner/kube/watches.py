"""Reading the changes that a watch of the API server sends."""

from collections.abc import Iterator, Mapping
from http import HTTPStatus
from urllib.parse import urlencode

from joiner.kube import wire
from joiner.kube.parsing import parse
from joiner.kube.transport import KubeError, Stream, Transport


class WatchEndedError(KubeError):
    """The API server closed a watch, which is routine under load."""


def start(transport: Transport, path: str, query: Mapping[str, str], version: str) -> Stream:
    """Starts a watch of the collection at `path`, for the changes after the resourceVersion `version`."""
    return transport.stream(f"{path}?{urlencode({**query, 'resourceVersion': version, 'watch': '1'})}")


def changes(stream: Stream) -> Iterator[wire.WatchEvent]:
    """Yields a watch's changes as they arrive. It always ends with a KubeError, which says why the watch has ended."""
    for line in _lines_of(stream):
        change = parse(line, wire.WatchEvent)
        if change.type == "ERROR":
            raise _error_of(parse(bytes(change.object), wire.Status))
        yield change
    raise WatchEndedError(0, "the watch ended")


def _lines_of(stream: Stream) -> Iterator[bytes]:
    """Yields a watch's whole lines. A load balancer or a restart may drop the connection at any byte."""
    try:
        yield from (line for line in stream if line.endswith(b"\n"))
    except KubeError as error:
        raise WatchEndedError(0, f"the watch was cut off: {error}") from error


def _error_of(status: wire.Status) -> KubeError:
    """Returns the error that a watch's ERROR event reports. An expired resourceVersion is routine."""
    error_type = WatchEndedError if status.code == HTTPStatus.GONE else KubeError
    return error_type(status.code, status.message, status.details.retry_after_seconds)
