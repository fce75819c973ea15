"""Counting the bytes that the functions read from the API server."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from joiner.kube.transport import Stream
from joiner_sandbox.lambdas import ObservedTransport


class Traffic:
    """The bytes of all responses and watches, once they are decompressed."""

    def __init__(self) -> None:
        self.total = 0

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """Counts the requests and watches that start in the block."""
        real_request, real_stream = ObservedTransport.request, ObservedTransport.stream

        def request(transport: ObservedTransport, method: str, path: str, body: object = None) -> bytes:
            response = real_request(transport, method, path, body)
            self.total += len(response)
            return response

        def stream(transport: ObservedTransport, path: str) -> Stream:
            return _CountedStream(real_stream(transport, path), self)

        with mock.patch.multiple(ObservedTransport, request=request, stream=stream):
            yield


class _CountedStream:
    def __init__(self, stream: Stream, traffic: Traffic) -> None:
        self._stream, self._traffic = stream, traffic

    def __iter__(self) -> Iterator[bytes]:
        for line in self._stream:
            self._traffic.total += len(line)
            yield line

    def close(self) -> None:
        self._stream.close()
