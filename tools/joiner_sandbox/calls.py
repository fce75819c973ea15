"""An invocation, and its calls to AWS and Kubernetes as the sandbox's hooks see them."""

import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from joiner_functions.routes import FUNCTIONS
from joiner_sandbox.clock import SandboxClock

_READS = ("GET ", "WATCH ", "Describe", "Get", "List", "Scan", "Query")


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
    sent: Any = None  # the parameters, or the body

    @property
    def service(self) -> str:
        return "kubernetes" if " " in self.name else self.name.partition(".")[0]

    @property
    def is_write(self) -> bool:
        return not (self.name if self.service == "kubernetes" else self.name.partition(".")[2]).startswith(_READS)

    @property
    def is_later_page(self) -> bool:
        return "continue=" in self.name or bool(self.sent and self.sent.keys() & {"NextToken", "ExclusiveStartKey"})

    @property
    def label(self) -> str:
        """A name for this kind of write, which is the same on every run."""
        name = re.sub(r"/(nodes|pods)/[^/]+", r"/\1/NAME", self.name.partition("?")[0])
        return f"{self.invocation.function} {name} {self._gist()}".rstrip()

    def _gist(self) -> str:
        if self.name.startswith("PATCH /api/v1/nodes/"):
            metadata = self.sent["metadata"]
            keys = [key for key in metadata["labels"] if re.search("registered|initialized|exclude", key)]
            keys += [each["key"] for each in self.sent["spec"]["taints"] if "disrupted" in each["key"]]
            keys += [f"cordon={self.sent['spec']['unschedulable']}"] if "unschedulable" in self.sent["spec"] else []
            keys += [f"finalizers={len(metadata['finalizers'])}"] if "finalizers" in metadata else []
            return " ".join(key.rpartition("/")[2] for key in keys)
        if self.name == "dynamodb.TransactWriteItems":
            actions = (pair for each in self.sent["TransactItems"] for pair in each.items())
            return ", ".join(dict.fromkeys(_written(*pair) for pair in actions if pair[0] != "ConditionCheck"))
        if self.name == "dynamodb.UpdateItem":
            return " ".join(self.sent["UpdateExpression"].split()[:4])
        return ", ".join(each["DetailType"] for each in self.sent["Entries"]) if self.service == "eventbridge" else ""


def _written(verb: str, action: dict[str, Any]) -> str:
    if verb == "Delete":
        return f"drop {action['Key']['kind']['S']}"
    body = json.loads(action["Item"]["body"]["S"])
    if isinstance(body, list):
        return f"history {body[0]['event']}"
    fields = ("awaits_room", "tainted_at", "drained_at", "shapes", "subnet", "empty_since")
    parts = [action["Item"]["kind"]["S"], body.get("phase", ""), *(name for name in fields if name in body)]
    return " ".join(filter(None, parts))
