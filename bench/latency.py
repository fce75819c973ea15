"""The time from a pod's creation to CreateFleet, through watch, the bus and a warm provision."""

import math
import random
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from bench import live_sandbox, steady
from bench.results import Row
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import GIB
from joiner_sandbox.calls import Call
from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.live import Live

_SAMPLES = 25
_BOOT_SECONDS = {"at rest": 600, "while a node joins every few seconds": 10}
_VCPUS = (
    labels.INSTANCE_PREFIX + "cpu"
)  # pods ask for a size that no running node has, and fill it: each needs a launch
_BURST_SECONDS, _BURST_QPS = 45, 20


def run(data: Path | None) -> Iterator[Row]:
    with steady.cluster(data) as box:
        failures, calls, plans, draw = list[Exception](), list[float](), list[float](), random.Random(0)
        live = Live(box, lambda _, error: failures.append(error), tick_seconds=60)

        def note(call: Call) -> None:
            if call.name == "ec2.CreateFleet" and not call.answered:
                calls.append(time.monotonic())

        box.lambdas.hooks.append(note)
        box.lambdas.on_output = lambda line: plans.extend([time.monotonic()] * (line.get("message") == "Planned"))
        live.run_until(bool, 10)
        for condition, boot in _BOOT_SECONDS.items():
            waits, earlier = list[float](), set(box.account.fleets.machines)
            box.kubelets.boot_seconds = partial(_boot_seconds, earlier, boot)
            for _ in range(_SAMPLES + 1):
                calls.clear()
                start, name = time.monotonic(), f"late-{len(earlier) + len(waits)}"
                box.kube.create(live_sandbox.pod(name, 3700, 4 * GIB, nodeSelector={_VCPUS: "4"}))
                assert live.run_until(lambda: calls, 60), failures
                waits.append(calls[0] - start)
                live.run_until(bool, draw.uniform(2, 4))
            p95 = statistics.quantiles(warm := waits[1:], n=20, method="inclusive")[-1]
            yield {"Figure": f"median {condition}, s", "Value": round(statistics.median(warm), 2)}
            yield {"Figure": f"p95 {condition}, s", "Value": round(p95, 2)}

        live.run_until(bool, 12)
        plans.clear()
        start = time.monotonic()
        for number in range(_BURST_SECONDS * _BURST_QPS):
            box.kube.create(live_sandbox.pod(f"burst-{number}", 1000, 2 * GIB, nodeSelector={_VCPUS: "8"}))
            live.run_until(bool, start + (number + 1) / _BURST_QPS - time.monotonic() - 0.03)
        during = list(plans)
        assert not failures, failures
        yield {"Figure": "a burst's first plan, s", "Value": round(during[0] - start, 2)}
        yield {"Figure": "least gap between its plans, s", "Value": round(min(b - a for a, b in pairwise(during)), 2)}


def _boot_seconds(earlier: set[str], seconds: float, machine: Machine) -> float:
    return math.inf if machine.instance_id in earlier else seconds
