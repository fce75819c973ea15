"""What happens in a sandbox, one line at a time, as it happens."""

import threading
import time
from collections.abc import Callable

from joiner.aws.clients import Json
from joiner.model import events
from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.sandbox import Sandbox

_LINES = {
    "Planned": "plans {nodes} node(s) for {pods} pod(s), at ${hourly_cost:.4f}/h",
    "Claims recorded": "records {claims} claim(s) and the request in DynamoDB",
    "Instance launched": "CreateFleet launches {instance}: {instance_type}, {capacity_type}, {zone}, ${price:.4f}/h",
    "Node ready": "{node} is ready, {seconds:.1f} s after its claim",
    "Interruption": "marks {node} as leaving ({reason})",
    "Removal planned": "decides to remove {node} ({reason}): {why}",
    "Node tainted": "taints {node}",
    "Pod evicted": "evicts {pod}",
    "Instance terminating": "terminates {instance}",
    "Node removed": "{instance} and its Node are gone ({reason})",
    "Removal called off": "calls off {disruption}: {why}",
    "Catalogue refreshed": "caches the catalogue: {types} instance types",
}
_ENVELOPE = ("level", "message", "timestamp", "service", "request_id")


class Narrator:
    def __init__(self, write: Callable[[str], None], leave_out: tuple[str, ...] = ()) -> None:
        self._write, self._leave_out = write, leave_out
        self._last_step = ""
        self._started, self._lock = time.monotonic(), threading.Lock()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def say(self, who: str, what: str) -> None:
        with self._lock:
            self._write(f"{self.elapsed:6.1f}s  {who:<12} {what}")

    def fall_silent(self) -> None:
        with self._lock:
            self._write = lambda _: None

    def follow(self, sandbox: Sandbox) -> None:
        def booted(machine: Machine) -> None:
            if failure := sandbox.kubelets.failures.get(machine.instance_id):
                self.say("kubelet", f"{machine.instance_id} does not join: {failure}")
            else:
                self.say(
                    "kubelet",
                    f"{machine.instance_id} boots from its {machine.image.system} user data, "
                    f"and registers as {machine.hostname}",
                )

        sandbox.lambdas.on_output, sandbox.bus.on_event, sandbox.kubelets.on_boot = self._log, self._event, booted

    def failure(self, function: str, error: Exception) -> None:
        self.say(function, f"failed: {type(error).__name__}: {error}")

    def _log(self, line: Json) -> None:
        message = line.get("message")
        if message in _LINES and message not in self._leave_out:
            text = _LINES[message].format_map(line)
            if text != self._last_step:  # two Lambdas may take the same step at once
                self.say(line["service"], text)
            self._last_step = text if message in ("Node tainted", "Instance terminating") else ""
        elif line.get("level") == "WARNING":
            details = ", ".join(f"{name}={value}" for name, value in line.items() if name not in _ENVELOPE)
            self.say(line["service"], f"warning: {message}" + (f" ({details})" if details else ""))

    def _event(self, event: Json) -> None:
        detail = event["detail"]
        if not detail or event["detail-type"] == events.DECISION:
            return  # one function passing the lease on to another, or a record of what was just said
        about = (
            f"{detail['count']} seen by {detail['feeder']} since its last event"
            if "feeder" in detail
            else " ".join(map(str, detail.values()))
        )
        self.say("bus", event["detail-type"] + (f" ({about})" if about else ""))
