"""Four things that Joiner does, each run to its end under whatever faults are armed."""

import math
import random
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from joiner_sandbox.faults import Faults
from tests.documents import (
    CAPACITY_TYPE,
    cluster,
    consolidating,
    deployment,
    needs,
    node_class,
    pod_budget,
    pod_term,
    required,
)
from tests.invariants import Invariants

SCENARIOS = ("scale-up", "interruption", "consolidation", "drift")
TYPES = ("c7i.large", "c7i.xlarge")
POOL_TAINT = {"key": "fixed", "effect": "NoSchedule"}  # the only one that a node may be left with
NOTICE_SECONDS = 120
_BOOTS_A_MINUTE = 3
_WRITES = ("PATCH", "POST", "DELETE", "ec2.CreateFleet", "ec2.Terminate", "ec2.St")


@dataclass(frozen=True)
class Size:
    nodes: int = 1  # at the start, or at the end of a scale-up; the pool's limit is the same
    has_pod_budget: bool = False


class Run:
    """One scenario. It is set up with no faults; `begin` starts the action, and `finish` checks the outcome."""

    def __init__(self, loop, scenario, size=Size(), seed=0, placement="scheduler"):
        self.loop, self.scenario, self.size = loop, scenario, size
        requirements = [needs(CAPACITY_TYPE, "In", "spot" if scenario == "interruption" else "on-demand")]
        self._pool = consolidating(requirements=requirements, budgets=["1"], limits={"nodes": size.nodes})
        self._cluster = cluster(placement=placement)
        loop.start(self._cluster, self._pool, types=TYPES)
        apart = required("podAntiAffinity", pod_term("web"))
        self._workloads = [deployment("web", size.nodes, "1", affinity=apart)]
        self._workloads += [deployment("peak", size.nodes, "2")] if scenario == "consolidation" else []
        if scenario != "scale-up":
            loop.run_fleet(*self._workloads, pods=size.nodes * len(self._workloads))
            loop.box.tick("consolidate")
            list(loop.box.due())
        if size.has_pod_budget:
            loop.apply(pod_budget("web", maxUnavailable=1))
        self._watch(seed, size.nodes)

    def _watch(self, seed, node_limit=math.inf, budget="1"):
        self.minutes, self.overlaps = 0, False
        self._old, self._ready = self.loop.launched(), len(self.loop.lambdas.logs("Node ready"))
        self.invariants = Invariants(self.loop, budget, node_limit)
        self.faults = Faults(self.loop.box, random.Random(seed))

    def begin(self):
        loop = self.loop
        if self.scenario == "scale-up":
            loop.apply(*self._workloads)
            loop.await_scheduler()
        elif self.scenario == "interruption":
            self.invariants.involuntary[self._old[0].hostname] = int(loop.clock.now()) + NOTICE_SECONDS
            loop.box.warn_spot(self._old[0].instance_id)
            self._deliver()
        elif self.scenario == "consolidation":
            loop.rescale(peak=0)
        else:
            loop.redeploy(self._cluster, self._pool, node_class(tags={"new": "yes"}))

    def minute(self):
        """A tick, the boots that follow, and the events that follow from each."""
        loop = self.loop
        loop.clock.jump(60)
        self.minutes += 1
        for machine in loop.alive():
            if loop.clock.now() >= self.invariants.involuntary.get(machine.hostname, float("inf")):
                loop.box.account.end_instance(machine.instance_id)
        self._invoke([(function, loop.box.bus.tick()) for function in ("consolidate", "provision")])
        self._deliver()
        for _ in range(_BOOTS_A_MINUTE):
            self._announce(loop.boot())
            has_events = not loop.box.bus.deliveries.empty()
            self._deliver()
            if self._ready != (ready := len(loop.lambdas.logs("Node ready"))):
                self._ready = ready
                loop.await_binding()
            if not has_events:
                break

    def is_done(self):
        loop, alive = self.loop, self.loop.alive()
        reached = {
            "scale-up": True,
            "interruption": self._old[:1] and self._old[0].ended_at is not None,
            "consolidation": loop.types() == ["c7i.large"] * self.size.nodes,
            "drift": not any(machine in alive for machine in self._old),
        }
        return reached[self.scenario] and self._is_clear() and len(alive) == len(loop.running()) == self.size.nodes

    def _is_clear(self):
        state = self.loop.box.state()
        cordoned = [node for node in self.loop.kube.nodes() if node["spec"].get("unschedulable")]
        return not (state.disruptions or state.launches or cordoned) and all(claim.ready_at for claim in state.claims)

    def run_for(self, minutes):
        for _ in range(minutes):
            if self.is_done():
                return
            self.minute()

    def finish(self):
        """Once the faults stop: every pod runs, nothing leaks, and further passes change nothing."""
        loop = self.loop
        self.faults.stop()
        self._converge()
        self.invariants.check_cost_at_rest()
        with loop.recording() as calls:
            loop.clock.jump(3600)
            self.minute()
        assert [call for call in calls if call.startswith(_WRITES) and not call.endswith("/events")] == [], (
            self._story()
        )
        nodes, claims = loop.kube.nodes(), loop.box.state().claims
        names = sorted(machine.hostname for machine in loop.alive() if not machine.is_stopped)
        assert sorted(node["metadata"]["name"] for node in nodes) == sorted(claim.node for claim in claims) == names
        assert not [node for node in nodes if "exclude-from" in str(node["metadata"]["labels"])]
        assert not [taint for node in nodes for taint in node["spec"].get("taints", ()) if taint != POOL_TAINT]
        self.invariants.check_history()
        assert self.invariants.violations == [], self._story()

    def _converge(self):
        for back_off in (0, 600, 1200, 2400):
            self.loop.clock.jump(back_off * (not self.is_done()))
            self.run_for(3 * self.size.nodes)
        assert self.is_done(), self._story()
        if seconds := self._backoff_seconds():  # a back-off may have held a removal back
            self.loop.clock.jump(seconds)
            self.minute()
            self.run_for(3 * self.size.nodes)
            assert self.is_done(), self._story()

    def _backoff_seconds(self):
        """How long it is until every back-off has ended."""
        now = self.loop.clock.now()
        return max([0, *(backoff.until - now for backoff in self.loop.box.state().backoffs)])

    def _announce(self, booted):
        if booted:
            self.loop.box.bus.route(self.loop.box.bus.envelope("joiner", "Nodes Joining", {}))

    def _deliver(self):
        self._invoke(self.loop.box.due())

    def _invoke(self, deliveries):
        if self.overlaps:
            self._invoke_side_by_side(deliveries)
        else:
            for function, payload in deliveries:
                self.loop.lambdas.invoke_async(function, payload)
                self._await_and_check()

    def _invoke_side_by_side(self, deliveries):
        """Each invocation has a thread. Meanwhile instances boot, and every new event is delivered at once."""
        loop = self.loop
        with ThreadPoolExecutor(8) as threads:
            started = [threads.submit(loop.lambdas.invoke_async, *each) for each in deliveries]
            while wait(started, timeout=0.05).not_done:
                self._announce(loop.box.kubelets.boot())
                started += [threads.submit(loop.lambdas.invoke_async, *each) for each in loop.box.due()]
        for invocation in started:
            invocation.result()
        if started:
            self._await_and_check()

    def _await_and_check(self):
        self.loop.await_scheduler()
        self.invariants.check_instances()

    def _story(self):
        hidden = ("level", "timestamp", "request_id")
        lines = [
            {k: v for k, v in line.items() if k not in hidden} for line in self.loop.lambdas.output if "message" in line
        ]
        return "\n".join(map(str, [self.faults.struck, *lines[-40:], self.loop.box.state().disruptions]))
