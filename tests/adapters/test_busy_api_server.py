"""The Kubernetes adapter and the watch, against a stub of an API server that is overloaded or restarting."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from kubernetes.client import Configuration

from joiner.kube import transport
from joiner.kube.api import KubeApi
from joiner.kube.transport import ConfiguredTransport, KubeError
from joiner.model.k8s.pods import Pod, PodShape
from joiner.workflows.triggers import watch
from tests.documents import pod


def page(*pods, more=""):
    return 200, {}, {"metadata": {"continue": more}, "items": pods}


def refusal(status, retry_after=None):
    return status, {"Retry-After": retry_after} if retry_after else {}, {"message": "not now"}


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(transport, "time", mock.Mock(sleep=waits.append))
    return waits


@pytest.fixture
def answering():
    """Returns a KubeApi whose requests get the given answers, in order."""
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answers.pop(0)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            self.do_GET()

    def api(*given):
        answers.extend(given)
        return KubeApi(ConfiguredTransport(Configuration(host=f"http://127.0.0.1:{server.server_port}")))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield api
        server.shutdown()


def test_a_read_waits_as_long_as_it_is_asked_to(answering, waits):
    kube = answering(refusal(503), refusal(429, "2"), page(pod("a")))

    assert ([each.name for each in kube.pods()], waits) == (["a"], [0.25, 2])


@pytest.mark.parametrize("retry_after", [None, "1", "60", "soon"])
def test_a_read_gives_up_within_seconds(answering, waits, retry_after):
    with pytest.raises(KubeError, match="429"):
        answering(*[refusal(429, retry_after)] * 10).pods()

    assert sum(waits) <= 5


def test_a_refused_eviction_is_not_waited_for(answering, waits):
    with pytest.raises(KubeError, match="429"):
        answering(refusal(429, "1")).evict(Pod("default", "a", PodShape(())))

    assert waits == []


def test_a_list_whose_version_expires_starts_again(answering):
    kube = answering(page(pod("old"), more="1"), refusal(410), page(pod("a"), more="2"), page(pod("b")))

    assert [each.name for each in kube.pods()] == ["a", "b"]


def test_a_nominated_pod_is_about_to_bind(answering):
    here, there = (pod(name, status={"nominatedNodeName": name}) for name in ("here", "there"))

    assert [each.name for each in answering(page(here, there, pod("c"))).pods_about_to_bind("here")] == ["here"]


def error_event(code, **fields):
    return json.dumps({"type": "ERROR", "object": {"code": code, "message": "go away", **fields}}).encode() + b"\n"


def cut_off():
    yield b'{"type": "ADD'
    raise KubeError(0, "connection reset")


@pytest.mark.parametrize(
    ("lines", "wait", "logged"),
    [
        (list, 1, "the watch ended"),
        (cut_off, 1, "connection reset"),
        (lambda: [error_event(410)], 1, "go away"),
        (lambda: [error_event(429, details={"retryAfterSeconds": 9})], 9, "go away"),
    ],
)
def test_a_watch_that_the_server_keeps_closing_never_raises(lines, wait, logged):
    runtime, waits = mock.MagicMock(), []
    runtime.clock.now = lambda: sum(waits)
    runtime.clock.sleep = waits.append
    runtime.transport.stream = lambda _: mock.MagicMock(__iter__=lambda _: iter(lines()))

    watch.run(runtime)

    assert set(waits) == {wait}
    assert logged in str(runtime.telemetry.mock_calls)
