"""CloudWatch Logs: passes the API server's own audit log through the stack's subscription filter."""

import base64
import gzip
import json
import re
from pathlib import Path
from typing import Any

from joiner.aws.clients import Json
from joiner_functions.routes import AUDIT_FILTER
from joiner_sandbox.environment import ACCOUNT

_TOKEN = re.compile(r'\s*(?:(&&|\|\||[()])|\$\.([\w.]+) = "([^"]*)")')


class AuditFeed:
    def __init__(self, log: Path, cluster: str) -> None:
        self._log, self._cluster = log, cluster
        self._position = log.stat().st_size

    def next_payload(self, now: float) -> Json | None:
        """The matching records since the last call, as a subscription delivers them."""
        with self._log.open("rb") as file:
            file.seek(self._position)
            whole_lines = file.read().rpartition(b"\n")[0]
        self._position += len(whole_lines) + bool(whole_lines)
        records = [
            line for line in whole_lines.decode().split("\n") if line and matches(AUDIT_FILTER, json.loads(line))
        ]
        return payload(self._cluster, records, now) if records else None


def payload(cluster: str, messages: list[str], now: float, kind: str = "DATA_MESSAGE") -> Json:
    batch = {
        "messageType": kind,
        "owner": ACCOUNT,
        "logGroup": f"/aws/eks/{cluster}/cluster",
        "logStream": "kube-apiserver-audit-sandbox",
        "subscriptionFilters": ["joiner"],
        "logEvents": [
            {"id": str(index), "timestamp": int(now * 1000), "message": text} for index, text in enumerate(messages)
        ],
    }
    return {"awslogs": {"data": base64.b64encode(gzip.compress(json.dumps(batch).encode())).decode()}}


def matches(pattern: str, record: Json) -> bool:
    """Evaluates a JSON filter pattern made of `=`, `&&`, `||` and parentheses. Anything else is an error."""
    body = pattern.strip().removeprefix("{").removesuffix("}").strip()
    if _TOKEN.sub("", body):
        raise ValueError(f"the sandbox cannot evaluate the filter pattern {pattern}")
    groups: list[list[list[bool]]] = [[[]]]  # for each open parenthesis, alternatives of conditions that must all hold
    for symbol, path, wanted in _TOKEN.findall(body):
        if symbol == "(":
            groups.append([[]])
        elif symbol == ")":
            inner = groups.pop()
            groups[-1][-1].append(any(map(all, inner)))
        elif symbol == "||":
            groups[-1].append([])
        elif path:
            groups[-1][-1].append(_lookup(record, path) == wanted)
    (top,) = groups
    return any(map(all, top))


def _lookup(value: Any, path: str) -> object:
    for step in path.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value
