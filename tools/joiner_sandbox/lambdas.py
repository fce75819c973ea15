"""Lambda: calls the real handlers, each with a Runtime of the sandbox's making."""

import contextlib
import importlib
import io
import json
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import boto3
import botocore.session

from joiner.aws.clients import Aws, AwsError, Json
from joiner.kube.transport import KubeError, Stream, Transport
from joiner.state.bucket import ConfigError
from joiner.workflows.runtime.runtime import Runtime, Settings
from joiner.workflows.runtime.telemetry import Telemetry
from joiner_functions import wiring
from joiner_functions.routes import FUNCTIONS
from joiner_sandbox.calls import Call, Crashed, Invocation
from joiner_sandbox.clock import SandboxClock
from joiner_sandbox.cloud.server import CloudServer
from joiner_sandbox.environment import SECRET_KEY

_PAGED = {"Scan": "Limit", "Query": "Limit", "DescribeInstances": "MaxResults"}


class Lambdas:
    def __init__(self, clock: SandboxClock, server: CloudServer) -> None:
        self._clock, self._server, self._current = clock, server, threading.local()
        self._loader = botocore.session.get_session().get_component("data_loader")
        self._clients: dict[tuple[str, str], Aws] = {}
        self._running: list[Invocation] = []
        self.output: list[Json] = []  # log lines and metric records
        self.on_output: Callable[[Json], None] = lambda _: None
        self.hooks: list[Callable[[Call], None]] = []
        self.on_call: Callable[[Call], None] = lambda _: None  # as a hook, but it outlasts an install
        self.page_size: int | None = None  # of every list, in place of the one asked for

    def deploy(self, settings: Settings, region: str) -> None:
        """As after a real deploy, every function starts cold."""
        self.settings = settings
        self._warm = {name: wiring.cold_start(settings, self.aws(name, region), self._clock) for name in FUNCTIONS}

    def aws(self, access_key: str, region: str) -> Aws:
        if (access_key, region) not in self._clients:
            core = botocore.session.get_session()
            core.register_component("data_loader", self._loader)  # EC2's model takes a second to load
            core.register("before-send", self._server.answer)
            core.register("before-parameter-build", self._note_parameters)
            core.register("before-call", partial(self._observe_aws, False))
            core.register("after-call", partial(self._observe_aws, True))
            session = boto3.Session(access_key, SECRET_KEY, region_name=region, botocore_session=core)
            self._clients[access_key, region] = Aws(session)
        return self._clients[access_key, region]

    def invoke(self, function: str, payload: object) -> None:
        """Raises what the handler raises. A killed invocation just ends."""
        invocation = Invocation(function, self._clock)
        self._running.append(invocation)
        # Where sleeps take no real time, work takes no clock time. `watch` never sleeps: it waits on its streams.
        is_held = self._clock.skips_sleep and function != "watch"
        try:
            hold = self._clock.held() if is_held else contextlib.nullcontext()
            with self.calling_as(invocation), hold, contextlib.suppress(Crashed):
                importlib.import_module(f"joiner_functions.{function}").handler(payload, invocation)
        finally:
            self._running.remove(invocation)

    @contextlib.contextmanager
    def calling_as(self, invocation: Invocation | None) -> Iterator[None]:
        """A block in which this thread's calls are the invocation's. With None, hooks see none of them."""
        outer = getattr(self._current, "invocation", None)  # a hook may run one function in the middle of another
        self._current.invocation = invocation
        try:
            yield
        finally:
            self._current.invocation = outer

    def invoke_async(self, function: str, payload: object) -> None:
        """As EventBridge does: a failure to reach AWS or Kubernetes is only logged. Any other error is raised."""
        try:
            self.invoke(function, payload)
        except (AwsError, KubeError, ConfigError) as error:
            self.output.append({"message": "Invocation failed", "service": function, "error": str(error)})

    def kill_all(self) -> None:
        for invocation in list(self._running):
            invocation.killed = True

    def logs(self, message: str) -> list[Json]:
        return [line for line in self.output if line.get("message") == message]

    def metric(self, name: str) -> list[float]:
        return [
            value
            for line in self.output
            if "_aws" in line and len(line["_aws"]["CloudWatchMetrics"][0]["Dimensions"][0]) == 1
            for value in line.get(name, ())
        ]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with wiring.override_factory(self._runtime_for):
            yield

    def _runtime_for(self, function: str, invocation: wiring.Context) -> Runtime:
        assert isinstance(invocation, Invocation)
        warm = self._warm[function]
        telemetry = Telemetry(self.settings.cluster, function, invocation.aws_request_id, _Output(self, invocation))
        ends_at = self._clock.now() + invocation.get_remaining_time_in_millis() / 1000
        transport = ObservedTransport(warm.transport, self, invocation)
        aws = _AwsOfInvocation(warm.aws, self, invocation)
        return Runtime(self.settings, invocation, aws, transport, warm.cache, warm.cooldowns, telemetry, ends_at)

    def _note_parameters(self, params: Json, model: Any, context: Json, **_: object) -> None:
        if self.page_size and getattr(self._current, "invocation", None) and model.name in _PAGED:
            params[_PAGED[model.name]] = self.page_size
        context["sent"] = params

    def _observe_aws(self, answered: bool, event_name: str, context: Json, **_: object) -> None:
        self.observe(event_name.partition(".")[2], answered, context["sent"])

    def observe(self, name: str, answered: bool, sent: object = None, by: Invocation | None = None) -> None:
        """`by` is for a call that may come from another of the invocation's threads."""
        if invocation := by or getattr(self._current, "invocation", None):
            invocation.check()
            with self.calling_as(None):  # what a hook itself reads is no call of the function's
                for hook in [self.on_call, *self.hooks]:
                    hook(Call(invocation, name, answered, sent))
            invocation.check()


class _AwsOfInvocation(Aws):
    """A function's clients, whose calls count as one invocation's from whichever of its threads they come."""

    def __init__(self, shared: Aws, lambdas: Lambdas, invocation: Invocation) -> None:
        super().__init__(shared.session)
        self._shared, self._lambdas, self._invocation = shared, lambdas, invocation

    def client(self, service: str, region: str | None = None) -> Any:
        return self._shared.client(service, region)

    def call(self, service: str, operation: str, /, **parameters: Any) -> Json:
        with self._lambdas.calling_as(self._invocation):
            return super().call(service, operation, **parameters)


class ObservedTransport:
    """A function's transport, whose calls the hooks see."""

    def __init__(self, transport: Transport, lambdas: Lambdas, invocation: Invocation) -> None:
        self._transport, self._lambdas, self._invocation = transport, lambdas, invocation

    def request(self, method: str, path: str, body: object = None) -> bytes:
        if self._lambdas.page_size:
            path = re.sub(r"limit=[0-9]+", f"limit={self._lambdas.page_size}", path)
        self._lambdas.observe(f"{method} {path}", False, body, self._invocation)
        answer = self._transport.request(method, path, body)
        self._lambdas.observe(f"{method} {path}", True, body, self._invocation)
        return answer

    def stream(self, path: str) -> Stream:
        self._lambdas.observe(f"WATCH {path}", False)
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
