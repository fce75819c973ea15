"""Lambda: calls the real handlers, each with a Runtime of the sandbox's making."""

import contextlib
import importlib
import io
import json
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import boto3
import botocore.session

from joiner.aws.clients import Aws, Json
from joiner.kube.transport import Stream, Transport
from joiner.workflows.runtime import Memo, Runtime, Settings, eks_transport
from joiner.workflows.telemetry import Telemetry
from joiner_functions import wiring
from joiner_functions.routes import FUNCTIONS
from joiner_sandbox.clock import SandboxClock
from joiner_sandbox.environment import LOOPBACK, SECRET_KEY


class Crashed(BaseException):
    """Raised by every call of an invocation that has been killed, so that not even its `finally` can act."""


@dataclass(eq=False)
class Invocation:
    function: str
    clock: SandboxClock
    aws_request_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    killed: bool = False

    def get_remaining_time_in_millis(self) -> int:
        return FUNCTIONS[self.function].timeout_seconds * 1000

    def check(self) -> None:
        if self.killed:
            raise Crashed

    def now(self) -> float:
        self.check()
        return self.clock.now()

    def sleep(self, seconds: float) -> None:
        self.clock.sleep(seconds)
        self.check()


@dataclass(frozen=True)
class Call:
    """One call to AWS or Kubernetes. Hooks see it before it is sent and again once it is answered."""

    invocation: Invocation
    name: str  # such as "ec2.CreateFleet" or "POST /api/v1/namespaces/default/events"
    answered: bool


class Lambdas:
    def __init__(self, clock: SandboxClock) -> None:
        self._clock, self._current = clock, threading.local()
        self._loader = botocore.session.get_session().get_component("data_loader")
        self._clients: dict[tuple[str, str], Aws] = {}
        self._running: list[Invocation] = []
        self.output: list[Json] = []  # log lines and metric records
        self.on_output: Callable[[Json], None] = lambda _: None
        self.hooks: list[Callable[[Call], None]] = []

    def deploy(self, settings: Settings, region: str) -> None:
        """As after a real deploy, every function starts cold."""
        self.settings, self._warm = settings, {}
        for function in FUNCTIONS:
            aws, memo = self.aws(function, region), Memo(self._clock)
            self._warm[function] = aws, eks_transport(settings, aws, memo), memo

    def aws(self, access_key: str, region: str) -> Aws:
        if (access_key, region) not in self._clients:
            core = botocore.session.get_session()
            core.register_component("data_loader", self._loader)  # EC2's model takes a second to load
            core.register("before-send", _refuse_other_hosts)
            core.register("before-call", lambda event_name, **_: self._observe(event_name.partition(".")[2], False))
            core.register("after-call", lambda event_name, **_: self._observe(event_name.partition(".")[2], True))
            session = boto3.Session(access_key, SECRET_KEY, region_name=region, botocore_session=core)
            self._clients[access_key, region] = Aws(session)
        return self._clients[access_key, region]

    def invoke(self, function: str, payload: object) -> None:
        """Raises what the handler raises. A killed invocation just ends."""
        self._current.invocation = invocation = Invocation(function, self._clock)
        self._running.append(invocation)
        try:
            with contextlib.suppress(Crashed):
                importlib.import_module(f"joiner_functions.{function}").handler(payload, invocation)
        finally:
            self._running.remove(invocation)
            self._current.invocation = None

    def kill_all(self) -> None:
        for invocation in list(self._running):
            invocation.killed = True

    def logs(self, message: str) -> list[Json]:
        return [line for line in self.output if line.get("message") == message]

    def metric(self, name: str) -> list[float]:
        return [value for line in self.output if "_aws" in line for value in line.get(name, ())]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with mock.patch.object(wiring, "runtime_for", self._runtime_for):
            yield

    def _runtime_for(self, function: str, invocation: Invocation) -> Runtime:
        aws, transport, memo = self._warm[function]
        telemetry = Telemetry(self.settings.cluster, function, invocation.aws_request_id, _Output(self, invocation))
        ends_at = self._clock.now() + invocation.get_remaining_time_in_millis() / 1000
        return Runtime(self.settings, invocation, aws, _Observed(transport, self._observe), memo, telemetry, ends_at)

    def _observe(self, name: str, answered: bool) -> None:
        if invocation := getattr(self._current, "invocation", None):
            invocation.check()
            for hook in list(self.hooks):
                hook(Call(invocation, name, answered))
            invocation.check()


class _Observed:
    def __init__(self, transport: Transport, observe: Callable[[str, bool], None]) -> None:
        self._transport, self._observe = transport, observe

    def request(self, method: str, path: str, body: object = None) -> bytes:
        self._observe(f"{method} {path}", False)
        answer = self._transport.request(method, path, body)
        self._observe(f"{method} {path}", True)
        return answer

    def stream(self, path: str) -> Stream:
        self._observe(f"WATCH {path}", False)
        return self._transport.stream(path)


class _Output(io.StringIO):
    def __init__(self, lambdas: Lambdas, invocation: Invocation) -> None:
        super().__init__()
        self._lambdas, self._invocation = lambdas, invocation

    def write(self, text: str) -> int:
        self._invocation.check()
        line = json.loads(text)
        self._lambdas.output.append(line)
        self._lambdas.on_output(line)
        return len(text)


def _refuse_other_hosts(request: Any, **_: object) -> None:
    if urlsplit(request.url).hostname != LOOPBACK:
        raise RuntimeError(f"the sandbox refuses to call {urlsplit(request.url).hostname}")
