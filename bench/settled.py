"""What the nodes cost once settled, with the real handlers and scheduler and nodes that boot at different speeds."""

import contextlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from bench import karpenter_model, live_sandbox, workloads
from bench.bench_pool import NARROW, WIDE, BenchPool
from bench.results import Row, percent_over
from joiner.planning.packing import packer, scheduler_aware
from joiner_sandbox import sandbox
from joiner_sandbox.sandbox import Sandbox

_BOOT_SECONDS = (2, 32, 12)  # the least, the most and the commonest; only their spread matters
_WAKE_SECONDS = 2


class Outcome(NamedTuple):
    planned: float
    settled: float
    top_ups: int


def run(data: Path | None) -> Iterator[Row]:
    for pool in (WIDE, NARROW):
        bench_pool, over_plan, over_model = BenchPool.of(data, pool), [], []
        for workload in (each for each in workloads.every(data) if len(each.queue) <= 5000):
            own, model = settle(bench_pool, workload), settle(bench_pool, workload, as_karpenter=True)
            over_plan.append(own.settled / own.planned)
            over_model.append(own.settled / model.settled)
            yield {
                "Pool": pool,
                "Workload (pods)": workload.title,
                "Joiner, $/h": own.settled,
                "Top-up nodes": own.top_ups,
                "Over its plan, %": percent_over(own.settled, own.planned),
                "Model of Karpenter, $/h": model.settled,
                "Joiner against that, %": percent_over(own.settled, model.settled),
            }
        yield {
            "Pool": pool,
            "Workload (pods)": "geometric mean",
            "Over its plan, %": percent_over(statistics.geometric_mean(over_plan), 1),
            "Joiner against that, %": percent_over(statistics.geometric_mean(over_model), 1),
        }


def settle(bench_pool: BenchPool, workload: workloads.Workload, as_karpenter: bool = False) -> Outcome:
    """The model of Karpenter runs in the same handlers: it takes the packer's place, and no node waits for others."""
    with contextlib.ExitStack() as stack:
        if as_karpenter:
            stack.enter_context(mock.patch.object(packer, "pack", lambda *given, **_: karpenter_model.pack(*given)))
            stack.enter_context(mock.patch.object(scheduler_aware, "scheduler_friendly_nodes", return_value=None))
        stack.enter_context(mock.patch.object(sandbox, "PodRunner"))  # which would slow the handlers, in one process
        box = stack.enter_context(live_sandbox.running(bench_pool, **({"join_wait": 0} if as_karpenter else {})))
        sizes = workload.size[workload.queue, :2].tolist()
        live_sandbox.create(box, (live_sandbox.pod(f"pod-{number}", *size) for number, size in enumerate(sizes)))
        live_sandbox.wait(lambda: all(pod.unschedulable for pod in live_sandbox.api(box).unbound_pods()))
        _until_all_are_bound(box)
        used = {pod.node for pod in live_sandbox.api(box).pods() if not pod.is_daemon_or_static}
        first, machines = box.lambdas.logs("Planned")[0], box.account.fleets.machines.values()
        return Outcome(
            first["hourly_cost"] + first["nodes"] * bench_pool.node_cost,
            sum(each.price + bench_pool.node_cost for each in machines if each.hostname in used),
            len(machines) - first["nodes"],
        )


def _until_all_are_bound(box: Sandbox) -> None:
    draw = random.Random(0)
    delays: dict[str, float] = defaultdict(lambda: draw.triangular(*_BOOT_SECONDS))
    box.kubelets.boot_seconds = lambda machine: delays[machine.instance_id]
    with ThreadPoolExecutor(32) as functions:
        calls, next_wake = [], 0.0

        def step() -> bool:
            nonlocal next_wake
            box.kubelets.boot()
            if time.monotonic() < next_wake:
                return False
            next_wake = time.monotonic() + _WAKE_SECONDS
            calls.append(functions.submit(box.tick, "provision"))
            waiting = box.kube.items("/api/v1/pods?fieldSelector=spec.nodeName%3D&limit=200")
            return all(each["metadata"].get("ownerReferences") for each in waiting) and len(waiting) < 200

        try:
            live_sandbox.wait(step, 0.05)
        finally:
            box.lambdas.kill_all()
    for call in calls:
        call.result()
