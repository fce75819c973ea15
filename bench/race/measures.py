"""What a run measures. The figures come from the mock EC2 and the audit log, and not from either autoscaler."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime

import numpy as np
from msgspec import Struct

from bench.race.runs import Run
from bench.race.services import PREFIX

# What `pod_lives` reads. It is less than the sandbox records, which spares the API server.
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "omitManagedFields": True,
    "rules": [
        {"level": "RequestResponse", "verbs": ["create"], "resources": [{"resources": ["pods", "pods/eviction"]}]},
        {"level": "Metadata", "verbs": ["create", "delete"], "resources": [{"resources": ["pods", "pods/binding"]}]},
    ],
}


class Instance(Struct, frozen=True):
    instance_type: str
    zone: str
    hourly_cost: float  # with its root volume
    launched_at: float
    ended_at: float | None = None

    @property
    def until(self) -> float:
        return math.inf if self.ended_at is None else self.ended_at


class PodLife(Struct):
    created_at: float
    bound_at: float = math.inf
    deleted_at: float = math.inf
    is_evicted: bool = False


class Phase(Struct, frozen=True):
    """The totals over a span of a run, and the fleet at its end."""

    seconds: float
    dollars: float
    launched: int
    evictions: int
    pending_pod_seconds: float
    p95_wait: float
    hourly_cost: float
    nodes: dict[str, int]  # by instance type
    is_cut_short: bool = False  # the fleet had not come to rest in time
    last_binding: float = 0  # in seconds since the phase began


class Result(Struct, frozen=True):
    """What is stored of a run. Times are in seconds since the autoscaler was given its first pods."""

    run: Run
    commit: str
    phases: dict[str, Phase]
    planned_hourly_cost: float | None  # of Joiner's plan for the first pods
    instances: list[Instance]
    failures: list[str]  # of Joiner's invocations, and of boots
    seconds: float
    cpu_seconds: float  # of all the run's processes
    load: float  # the machine's mean load average


def pod_lives(audit_lines: Iterable[str], zero: float) -> list[PodLife]:
    """Returns what happened to each of the workload's pods, in seconds since `zero`."""
    events = [json.loads(line) for line in audit_lines if line.endswith("\n")]  # the last may be half written
    lives: dict[str, PodLife] = {}
    # The log is in order of the answers, and a pod can be bound before its creation has been answered.
    for event in sorted(events, key=lambda event: event["requestReceivedTimestamp"]):
        target = event["objectRef"]
        name = target.get("name") or event.get("responseObject", {}).get("metadata", {}).get("name", "")
        is_dry_run = "dryRun" in event["requestURI"] or event.get("requestObject", {}).get("deleteOptions", {}).get(
            "dryRun"
        )
        if not name.startswith(PREFIX) or event["responseStatus"]["code"] >= 300 or is_dry_run:
            continue
        at = datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp() - zero
        action = target.get("subresource", event["verb"])
        if action == "create":
            lives[name] = PodLife(at)
        elif life := lives.get(name):
            if action == "binding":
                life.bound_at = at
            elif life.deleted_at == math.inf:  # a pod that is already leaving cannot be evicted again
                life.deleted_at = at
                life.is_evicted = action == "eviction"
    return list(lives.values())


def phase(instances: Sequence[Instance], pods: Sequence[PodLife], start: float, end: float) -> Phase:
    def seconds_within(since: float, until: float) -> float:
        return max(min(until, end) - max(since, start), 0)

    waits = [seconds_within(pod.created_at, min(pod.bound_at, pod.deleted_at)) for pod in pods]
    dollars = sum(each.hourly_cost * seconds_within(each.launched_at, each.until) for each in instances) / 3600
    fleet = [each for each in instances if each.launched_at <= end < each.until]
    return Phase(
        seconds=round(end - start, 1),
        dollars=round(dollars, 6),
        launched=sum(start <= each.launched_at < end for each in instances),
        evictions=sum(pod.is_evicted and start <= pod.deleted_at < end for pod in pods),
        pending_pod_seconds=round(sum(waits), 1),
        p95_wait=round(float(np.percentile([wait for wait in waits if wait] or [0], 95)), 1),
        hourly_cost=round(sum(each.hourly_cost for each in fleet), 6),
        nodes=dict(Counter(each.instance_type for each in fleet)),
        last_binding=round(max((pod.bound_at - start for pod in pods if start <= pod.bound_at < end), default=0), 1),
    )
