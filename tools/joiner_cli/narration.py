"""Prints what happens in a sandbox as it happens, one line for each step."""

import threading
import time
from collections.abc import Callable

from joiner.aws.clients import Json
from joiner.model import events
from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.sandbox import Sandbox

# By a function's log message: the line to print, which is formatted with the fields of the log record.
_TEMPLATES = {
    "Planned": "plans {nodes} node(s) for {pods} pod(s), at ${hourly_cost:.4f}/h",
    "Claims recorded": "records {claims} claim(s) and the request in DynamoDB",
    "Instance launched": "CreateFleet launches {instance}: {instance_type}, {capacity_type}, {zone}, ${price:.4f}/h",
    "Standby node launched": "keeps {instance} for standby",
    "Standby node stopped": "has stopped the standby node {instance}",
    "Standby node started": "StartInstances starts the standby node {instance}",
    "Node ready": "{node} is ready, {seconds:.1f} s after its claim",
    "Interruption": "marks {node} as leaving ({reason})",
    "Removal planned": "decides to remove {node} ({reason}): {why}",
    "Node tainted": "taints {node}",
    "Pod bound": "binds {pod} to {node}",
    "Pod evicted": "evicts {pod}",
    "Instance terminating": "terminates {instance}",
    "Node removed": "{instance} and its Node are gone ({reason})",
    "Removal called off": "calls off {disruption}: {why}",
    "Catalogue refreshed": "caches the catalogue: {types} instance types",
}
_STANDARD_LOG_FIELDS = ("level", "message", "timestamp", "service", "request_id")
# Two functions may take one of these steps at once. The step is printed only once.
_REPEATABLE_STEPS = ("Node tainted", "Instance terminating")


class Narrator:
    """Turns a sandbox's logs, events and boots into lines for `write`. `leave_out` lists log messages to skip."""

    def __init__(self, write: Callable[[str], None], leave_out: tuple[str, ...] = ()) -> None:
        self._write = write
        self._leave_out = leave_out
        self._last_repeatable_line = ""
        self._started = time.monotonic()
        self._lock = threading.Lock()  # each invocation of a function runs on its own thread

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def say(self, speaker: str, text: str) -> None:
        with self._lock:
            self._write(f"{self.elapsed:6.1f}s  {speaker:<12} {text}")

    def mute(self) -> None:
        """Drops every later line."""
        with self._lock:
            self._write = lambda _: None

    def follow(self, sandbox: Sandbox) -> None:
        """Subscribes to the sandbox's function logs, bus events and instance boots."""

        def on_boot(machine: Machine) -> None:
            if failure := sandbox.kubelets.failures.get(machine.instance_id):
                self.say("kubelet", f"{machine.instance_id} does not join: {failure}")
            else:
                self.say(
                    "kubelet",
                    f"{machine.instance_id} boots from its {machine.image.system} user data, "
                    f"and registers as {machine.hostname}",
                )

        sandbox.lambdas.on_output = self._on_log
        sandbox.bus.on_event = self._on_event
        sandbox.kubelets.on_boot = on_boot

    def say_failure(self, function: str, error: Exception) -> None:
        self.say(function, f"failed: {type(error).__name__}: {error}")

    def _on_log(self, record: Json) -> None:
        message = record.get("message")
        if message in _TEMPLATES and message not in self._leave_out:
            line = _TEMPLATES[message].format_map(record)
            if line != self._last_repeatable_line:
                self.say(record["service"], line)
            self._last_repeatable_line = line if message in _REPEATABLE_STEPS else ""
        elif record.get("level") == "WARNING":
            details = ", ".join(f"{name}={value}" for name, value in record.items() if name not in _STANDARD_LOG_FIELDS)
            self.say(record["service"], _with_details(f"warning: {message}", details))

    def _on_event(self, event: Json) -> None:
        detail = event["detail"]
        # An event with no detail is one function handing the lease to another. A Decision repeats what was logged.
        if not detail or event["detail-type"] == events.DECISION:
            return
        if "feeder" in detail:  # the event is from a trigger
            details = f"{detail['count']} seen by {detail['feeder']} since its last event"
        else:
            details = " ".join(map(str, detail.values()))
        self.say("bus", _with_details(event["detail-type"], details))


def _with_details(text: str, details: str) -> str:
    return f"{text} ({details})" if details else text
