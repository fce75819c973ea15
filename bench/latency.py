"""The time from a pod's creation to CreateFleet or StartInstances, through watch, the bus and a warm provision."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from bench import live_sandbox, served_copies, steady
from bench.results import Row
from joiner.model.config.policies import Standby
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import GIB
from joiner.model.records.node_claims import NodeClaimPhase
from joiner_sandbox.calls import Call
from joiner_sandbox.live import Live
from joiner_sandbox.sandbox import Sandbox

_SAMPLES = 20
_LAUNCH, _START = "ec2.CreateFleet", "ec2.StartInstances"
_BOOT_SECONDS = {"at rest": 600, "while a node joins every few seconds": 10}
# Pods ask for a size that no running node has, and fill it. So each needs a launch.
_SELECTOR = {labels.INSTANCE_PREFIX + "cpu": "4"}


def run(data: Path | None) -> Iterator[Row]:
    with steady.cluster(data) as box:
        failures = list[Exception]()
        live = Live(box, lambda _, error: failures.append(error), tick_seconds=60, look_seconds=math.inf)
        for copies in (9, 0):  # the copies first, as they are made of the pods that run before any sample
            with served_copies.appended(box, copies) if copies else contextlib.nullcontext():
                box.deploy(box.config)  # so that no function has a cache of the other cluster
                live.run_until(bool, 15)
                for condition, boot_seconds in _BOOT_SECONDS.items():
                    yield _row(steady.PODS * (copies + 1), condition, _waits(box, live, boot_seconds, _LAUNCH))
        _keep_standby_nodes(box, live)
        yield _row(steady.PODS, "to StartInstances, while nodes join", _waits(box, live, 10, _START))
        assert not failures, failures


def _row(pods: int, condition: str, waits: list[float]) -> Row:
    return {
        "Pods": pods,
        "Condition": condition,
        "Median, s": round(statistics.median(waits), 2),
        "p95, s": round(statistics.quantiles(waits, n=20, method="inclusive")[-1], 2),
    }


def _keep_standby_nodes(box: Sandbox, live: Live) -> None:
    """Deploys a standby node for each sample, and waits until they have all stopped."""
    count, earlier = _SAMPLES + 1, set(box.account.fleets.machines)
    box.kubelets.boot_seconds = lambda machine: math.inf if machine.instance_id in earlier else 0
    cluster = replace(box.config.cluster, standby={"default": Standby(count, "c7i.xlarge")})
    box.deploy(replace(box.config, cluster=cluster))

    def have_stopped() -> bool:
        box.tick("consolidate")
        live.run_until(bool, 2)
        return sum(claim.phase is NodeClaimPhase.STOPPED for claim in box.state().standby_claims) == count

    live_sandbox.wait(have_stopped)


def _waits(box: Sandbox, live: Live, boot_seconds: float, call_name: str) -> list[float]:
    """Creates one pod at a time, and returns the seconds until the call for each. Earlier instances never boot."""
    calls, waits, draw = list[float](), list[float](), random.Random(0)
    earlier = {instance_id for instance_id, machine in box.account.fleets.machines.items() if not machine.is_stopped}
    box.kubelets.boot_seconds = lambda machine: math.inf if machine.instance_id in earlier else boot_seconds

    def note(call: Call) -> None:
        if call.name == call_name and not call.answered:
            calls.append(time.monotonic())

    box.lambdas.hooks.append(note)
    for number in range(_SAMPLES + 1):
        calls.clear()
        start, name = time.monotonic(), f"late-{len(earlier) + number}"
        box.kube.create(live_sandbox.pod(name, 3700, 4 * GIB, nodeSelector=_SELECTOR))
        if live.run_until(lambda: calls, 60):
            waits.append(calls[0] - start)
        else:  # which is right only if the pod took a node that was just joining, and so was never pending
            assert box.kube.get(f"/api/v1/namespaces/default/pods/{name}")["spec"].get("nodeName"), name
        live.run_until(bool, draw.uniform(2, 4))
    box.lambdas.hooks.remove(note)
    return waits[1:]
