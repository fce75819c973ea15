"""The sandbox in real time, with Karpenter or Joiner to scale it, and nodes that boot at different speeds."""

import contextlib
import json
import math
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench import live_sandbox
from bench.bench_pool import BenchPool
from bench.race import manifests, measures, services
from bench.race.karpenter import Karpenter
from bench.race.measures import Instance, Phase
from bench.race.runs import BOOT_SECONDS, Job, RaceError
from bench.race.services import Service
from joiner.model.config.cluster import Config
from joiner_sandbox import sandbox
from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.live import Live
from joiner_sandbox.processes import ProcessGroup

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
TICK_SECONDS = 60  # as on AWS

_STEP_SECONDS = 0.2
_PATIENCE_SECONDS = 900
_REST_PATIENCE_SECONDS = 3600  # each round of a tuned pool's consolidation takes over five minutes
_QUIET_SECONDS = 22  # Karpenter leaves a node alone for 20 s after it has meant a pod for it


class Rig:
    def __init__(self, box: sandbox.Sandbox, job: Job) -> None:
        self.box, self.job, self.run = box, job, job.run
        self.bench_pool = BenchPool.of(Path(job.data), self.run.scenario.pool)
        self.services = services.of(self.run.scenario.workload, Path(job.data), self.run.scale)
        self.pool = manifests.node_pool(self.run, self.bench_pool, self.services)
        self.karpenter = Karpenter(box, job, self.pool)
        self.joiner: Live | None = None
        self.failures: list[str] = []
        self.loads: list[float] = []
        self.planned_hourly_cost: float | None = None
        self._zero = time.time()
        draw = random.Random(self.run.seed)
        self._boot_seconds: dict[str, float] = defaultdict(lambda: draw.triangular(*BOOT_SECONDS))
        live_sandbox.install(box, self.bench_pool, self.config())
        self._stagger_boots()

    def config(self, mode: str = "active") -> Config:
        return self.bench_pool.read(manifests.for_joiner(self.run, self.pool, mode), manifests.CLUSTER).config

    def now(self) -> float:
        return time.time() - self._zero

    def restart_clock(self) -> None:
        self._zero = time.time()

    def machines(self) -> list[Machine]:
        with self.box.account.lock:
            return list(self.box.account.fleets.machines.values())

    def begin(self, first: Sequence[Service], by_joiner: bool, holds_lease: bool = False) -> None:
        """Creates the Deployments, and starts the clock and the autoscaler once all their pods are pending.

        So both autoscalers see one batch, however busy the machine is. Both have fetched their prices by then.
        """
        if by_joiner:
            self.box.tick("consolidate")
        live_sandbox.create(self.box, (document for service in first for document in services.documents(service)))
        api, pods = live_sandbox.api(self.box), sum(service.replicas for service in first)
        self.until("the pods to be pending", lambda: sum(pod.unschedulable for pod in api.unbound_pods()) == pods)
        if not by_joiner:
            # Only now. It looks at each pod again every 10 s, so pods that it saw trickle in keep its batch open.
            self.karpenter.start(holds_lease)
        self.restart_clock()
        if by_joiner:
            self.start_joiner()
        else:
            self.karpenter.give_pool()

    def start_joiner(self) -> None:
        def note_failure(function: str, error: Exception) -> None:
            self.failures.append(f"{function}: {error!r}")

        self.joiner = Live(self.box, note_failure, TICK_SECONDS, _STEP_SECONDS, look_seconds=math.inf)
        self._stagger_boots()

    def run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.karpenter.check()
            self.loads.append(os.getloadavg()[0])
            if self.joiner:
                self.joiner.run_until(lambda: False, min(left, _STEP_SECONDS))
            else:
                self.box.plane.check()
                self.box.kubelets.boot()
                time.sleep(_STEP_SECONDS)

    def until(self, what: str, is_done: Callable[[], object], patience: float = _PATIENCE_SECONDS) -> None:
        deadline = time.monotonic() + patience
        while not is_done():
            if time.monotonic() > deadline:
                raise RaceError(f"waited {patience:.0f} s for {what}")
            self.run_for(1)

    def all_run(self) -> bool:
        return all(
            each["status"].get("readyReplicas", 0) == each["status"].get("replicas", 0) == each["spec"]["replicas"]
            for each in self.box.kube.items(DEPLOYMENTS)
        )

    def first_fleet(self) -> Phase:
        """Waits until every pod runs, and notes what Joiner had planned for them."""
        self.until("every pod to run", self.all_run)
        unplanned = sum(each["spec"]["replicas"] for each in self.box.kube.items(DEPLOYMENTS))
        for plan in self.box.lambdas.logs("Planned"):
            if unplanned > 0:  # any further plan is for pods that the scheduler has stranded
                cost = plan["hourly_cost"] + plan["nodes"] * self.bench_pool.node_cost
                self.planned_hourly_cost = (self.planned_hourly_cost or 0) + cost
                unplanned -= plan["pods"]
        return self.measure(0)

    def rest(self) -> bool:
        """Waits out consolidateAfter, and then two searches that change nothing. Returns whether that came in time."""
        quiet_seconds = _QUIET_SECONDS + (manifests.TUNED_WAIT_SECONDS if self.run.contestant.is_tuned else 0)
        busy_at, searches_due = self.now(), None
        deadline = self.now() + _REST_PATIENCE_SECONDS
        while self.now() < deadline:
            self.run_for(3)
            searches = None if searches_due is None else self._searches()  # first, so that the look below is later
            if self._is_busy():
                busy_at = self.now()
            changed_at = max(each.ended_at or each.launched_at for each in self.instances())
            if self.now() < max(busy_at, changed_at) + quiet_seconds:
                searches_due = None
            elif searches is None or searches_due is None:
                if self.karpenter.is_running:
                    self.karpenter.search_again()
                searches_due = self._searches() + 2
            elif searches >= searches_due:
                return True
        return False

    def instances(self) -> list[Instance]:
        return [
            Instance(
                machine.description["InstanceType"],
                machine.zone,
                machine.price + self.bench_pool.node_cost,
                round(machine.launched_at - self._zero, 2),
                None if machine.ended_at is None else round(machine.ended_at - self._zero, 2),
            )
            for machine in self.machines()
        ]

    def measure(self, start: float, end: float | None = None) -> Phase:
        end = self.now() if end is None else end
        with self.box.plane.audit_log.open() as log:
            pods = measures.pod_lives(log, self._zero)
        return measures.phase(self.instances(), pods, start, end)

    def _stagger_boots(self) -> None:
        self.box.kubelets.boot_seconds = lambda machine: self._boot_seconds[machine.instance_id]

    def _searches(self) -> int:
        return self.joiner.finished["consolidate"] if self.joiner else self.karpenter.searches()

    def _is_busy(self) -> bool:
        nodes = self.box.kube.nodes()
        is_booting = len(nodes) < sum(machine.ended_at is None for machine in self.machines())
        return is_booting or any(node["spec"].get("taints") for node in nodes) or not self.all_run()


@contextlib.contextmanager
def running(job: Job) -> Iterator[Rig]:
    """Runs the rig until the block ends, and then keeps the autoscalers' logs beside the result."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as audit_policy:
        json.dump(measures.AUDIT_POLICY, audit_policy)
        audit_policy.flush()
        with sandbox.running(new_group=lambda: _thrifty_group(audit_policy.name)) as box:
            rig = Rig(box, job)
            try:
                yield rig
            finally:
                rig.karpenter.stop()
                if lines := [json.dumps(line) + "\n" for line in list(box.lambdas.output) if "_aws" not in line]:
                    job.file(".joiner.log").write_text("".join(lines))


def _thrifty_group(audit_policy: str) -> ProcessGroup:
    """The control plane's processes, with fewer threads, heartbeats and audit records than tests give them."""
    flags = {
        "etcd": ["--heartbeat-interval=500", "--election-timeout=2500"],
        "kube-apiserver": [f"--audit-policy-file={audit_policy}"],
    }
    return ProcessGroup({"GOGC": "400", "GOMAXPROCS": "1"}, flags)
