"""Injects faults, through the hooks on botocore and on the Kubernetes transport."""

import random
import threading
from collections.abc import Callable
from typing import TypeVar

from botocore.exceptions import ClientError, EndpointConnectionError, ReadTimeoutError

from joiner.kube.transport import KubeError
from joiner.state.lease import LEASE_SECONDS
from joiner_sandbox.calls import Call
from joiner_sandbox.node_faults import NodeFaults
from joiner_sandbox.sandbox import Sandbox

Matcher = Callable[[Call], bool]
Item = TypeVar("Item")

# The shortest and the longest time that a call takes, by its name or else its service. These are assumptions.
_LATENCY_SECONDS = {"ec2.CreateFleet": (1.5, 4), "ec2": (0.1, 0.6), "dynamodb": (0.005, 0.03)}
_OTHER_LATENCY_SECONDS = (0.01, 0.1)
_BOOT_SECONDS = (25, 55)


class Faults:
    """Each method arms one fault. `skip` lets that many matching calls through first."""

    def __init__(self, sandbox: Sandbox, rng: random.Random) -> None:
        self._sandbox, self._rng = sandbox, rng
        self._hooks: list[Callable[[Call], None]] = []
        self.struck: list[str] = []  # what has really happened so far
        self.nodes = NodeFaults(sandbox, self.struck)

    def add_latency(self) -> None:
        """Has every call and boot take time on the clock. Calls from different threads take that time side by side."""
        clock, this_thread = self._sandbox.clock, threading.local()

        def take_time(call: Call) -> None:
            if call.answered:
                clock.advance_to(getattr(this_thread, "answer_at", 0))
                return
            bounds = _LATENCY_SECONDS.get(call.name) or _LATENCY_SECONDS.get(call.service, _OTHER_LATENCY_SECONDS)
            this_thread.answer_at = clock.now() + self._rng.uniform(*bounds)

        self._add(take_time)
        self._sandbox.kubelets.boot_seconds = lambda machine: random.Random(machine.hostname).uniform(*_BOOT_SECONDS)
        self.struck.append("calls take time")

    def crash(self, matches: Matcher, answered: bool, skip: int = 0) -> None:
        def kill(call: Call) -> None:
            call.invocation.killed = True

        self._once(f"crash {'after' if answered else 'before'}", matches, answered, skip, kill)

    def lose_response(self, matches: Matcher, skip: int = 0) -> None:
        """Makes a write time out after it has taken effect."""
        self._once("response lost to", matches, True, skip, _time_out)

    def stall(self, matches: Matcher, skip: int = 0) -> None:
        """Delays an invocation until its lease has expired, and lets other invocations run meanwhile."""

        def overtake(_: Call) -> None:
            self._sandbox.clock.jump(LEASE_SECONDS + 1)
            for function in ("provision", "consolidate"):
                self._sandbox.lambdas.invoke_async(function, self._sandbox.bus.tick())

        self._once("stall before", matches, False, skip, overtake)

    def throttle(self, matches: Matcher, seconds: float) -> None:
        self._during("throttled", matches, seconds, _throttle)

    def outage(self, service: str, seconds: float, skip: int = 0) -> None:
        """Refuses connections to `service`: "kubernetes", or an AWS service such as "dynamodb" or "s3"."""
        self._during("outage at", lambda call: call.service == service, seconds, _refuse_connection, skip)

    def cut_lists(self, seconds: float) -> None:
        """Lists come one item to a page, and some break off after their first page."""
        self._sandbox.lambdas.page_size = 1

        def cut(call: Call) -> None:
            if call.service == "kubernetes":
                raise KubeError(410, "the continue token has expired")
            _time_out(call)

        self._during("list cut at", lambda call: call.is_later_page and self._rng.random() < 0.3, seconds, cut)

    def hide_new_instances(self, seconds: float) -> None:
        self._sandbox.account.instances.hidden_seconds = seconds
        self.struck.append(f"new instances hidden for {seconds} s")

    def garble_events(self, drop: float, repeat: float) -> None:
        """Drops and repeats events with these probabilities, and reorders them."""

        def garbled(waiting: list[Item]) -> list[Item]:
            delivered = [each for each in waiting if self._rng.random() >= drop]
            delivered += [each for each in delivered if self._rng.random() < repeat]
            self._rng.shuffle(delivered)
            return delivered

        self._sandbox.bus.tamper = garbled
        self.struck.append(f"events dropped at {drop} and repeated at {repeat}")

    def stop(self) -> None:
        self.nodes.stop()
        sandbox = self._sandbox
        sandbox.lambdas.hooks[:] = [hook for hook in sandbox.lambdas.hooks if hook not in self._hooks]
        sandbox.lambdas.page_size, sandbox.account.instances.hidden_seconds, sandbox.bus.tamper = None, 0, list

    def _once(self, what: str, matches: Matcher, answered: bool, skip: int, act: Callable[[Call], None]) -> None:
        def hook(call: Call) -> None:
            nonlocal skip
            if skip >= 0 and call.answered == answered and matches(call) and (skip := skip - 1) < 0:
                self.struck.append(f"{what} {call.label}")
                act(call)

        self._add(hook)

    def _during(self, what: str, matches: Matcher, seconds: float, act: Callable[[Call], None], skip: int = 0) -> None:
        """Arms a fault that lasts for `seconds`, counted from the first call that it strikes."""
        until: float | None = None

        def hook(call: Call) -> None:
            nonlocal skip, until
            if call.answered or not matches(call) or (skip := skip - 1) >= 0:
                return
            if until is None:
                until = self._sandbox.clock.now() + seconds
                self.struck.append(f"{what} {call.label} for {seconds} s")
            if self._sandbox.clock.now() < until:
                act(call)

        self._add(hook)

    def _add(self, hook: Callable[[Call], None]) -> None:
        self._hooks.append(hook)
        self._sandbox.lambdas.hooks.append(hook)


def _time_out(call: Call) -> None:
    raise KubeError(0, "timed out") if call.service == "kubernetes" else ReadTimeoutError(endpoint_url="loopback")


def _refuse_connection(call: Call) -> None:
    if call.service == "kubernetes":
        raise KubeError(0, "connection refused")
    raise EndpointConnectionError(endpoint_url="loopback")


def _throttle(call: Call) -> None:
    if call.service == "kubernetes":
        raise KubeError(429, "too many requests")
    code, status = ("RequestLimitExceeded", 503) if call.service == "ec2" else ("ThrottlingException", 400)
    raise ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, call.name)
