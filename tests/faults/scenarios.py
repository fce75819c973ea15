"""Four things that Joiner does, each run to its end under whatever faults are armed."""

import random
from dataclasses import dataclass

from joiner_sandbox.faults import Faults
from tests.documents import CAPACITY_TYPE, consolidating, deployment, needs, node_class, pod_budget, pod_term, required
from tests.invariants import Invariants

SCENARIOS = ("scale-up", "interruption", "consolidation", "drift")
TYPES = ("c7i.large", "c7i.xlarge")
POOL_TAINT = {"key": "fixed", "effect": "NoSchedule"}  # the only one that a node may be left with
_NOTICE_SECONDS = 120
_WRITES = ("PATCH", "POST", "DELETE", "ec2.CreateFleet", "ec2.Terminate")


@dataclass(frozen=True)
class Size:
    nodes: int = 1  # at the start, or at the end of a scale-up; the pool's limit is the same
    has_pod_budget: bool = False


class Run:
    """One scenario. It is set up with no faults; `begin` starts the action, and `finish` checks the outcome."""

    def __init__(self, loop, scenario, size=Size(), seed=0):
        self.loop, self.scenario, self.size = loop, scenario, size
        requirements = [needs(CAPACITY_TYPE, "In", "spot" if scenario == "interruption" else "on-demand")]
        self._pool = consolidating(requirements=requirements, budgets=["1"], limits={"nodes": size.nodes})
        loop.start(self._pool, types=TYPES)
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

    def _watch(self, seed, node_limit):
        self._old, self._ready = self.loop.launched(), len(self.loop.lambdas.logs("Node ready"))
        self.invariants = Invariants(self.loop, "1", node_limit)
        self.faults = Faults(self.loop.box, random.Random(seed))

    def begin(self):
        loop = self.loop
        if self.scenario == "scale-up":
            loop.apply(*self._workloads)
            loop.await_scheduler()
        elif self.scenario == "interruption":
            self.invariants.involuntary[self._old[0].hostname] = int(loop.clock.now()) + _NOTICE_SECONDS
            loop.box.warn_spot(self._old[0].instance_id)
            self._deliver()
        elif self.scenario == "consolidation":
            loop.rescale(peak=0)
        else:
            loop.redeploy(self._pool, node_class(tags={"new": "yes"}))

    def minute(self):
        """A tick, a boot, and the events that follow from each."""
        loop = self.loop
        loop.clock.jump(60)
        for machine in loop.alive():
            if loop.clock.now() >= self.invariants.involuntary.get(machine.hostname, float("inf")):
                loop.box.account.end_instance(machine.instance_id)
        self._invoke("consolidate")
        self._invoke("provision")
        self._deliver()
        if loop.boot():
            loop.box.bus.route(loop.box.bus.envelope("joiner", "Nodes Joining", {}))
            self._deliver()
        if self._ready != (ready := len(loop.lambdas.logs("Node ready"))):
            self._ready = ready
            loop.await_binding()

    def is_done(self):
        loop, alive = self.loop, self.loop.alive()
        reached = {
            "scale-up": True,
            "interruption": self._old[:1] and self._old[0].ended_at is not None,
            "consolidation": loop.types() == ["c7i.large"] * self.size.nodes,
            "drift": not any(machine in alive for machine in self._old),
        }
        state = loop.box.state()
        is_clear = not (state.disruptions or state.launches) and all(claim.ready_at for claim in state.claims)
        return reached[self.scenario] and is_clear and len(alive) == len(loop.running()) == self.size.nodes

    def run_for(self, minutes):
        for _ in range(minutes):
            if self.is_done():
                return
            self.minute()

    def finish(self):
        """Once the faults stop: every pod runs, nothing leaks, and further passes change nothing."""
        loop = self.loop
        self.faults.stop()
        for back_off in (0, 600, 1200, 2400):
            loop.clock.jump(back_off * (not self.is_done()))
            self.run_for(3 * self.size.nodes)
        assert self.is_done(), self._story()
        with loop.recording() as calls:
            loop.clock.jump(3600)
            self.minute()
        assert [call for call in calls if call.startswith(_WRITES) and not call.endswith("/events")] == [], (
            self._story()
        )
        nodes, claims = loop.kube.nodes(), loop.box.state().claims
        names = sorted(machine.hostname for machine in loop.alive())
        assert sorted(node["metadata"]["name"] for node in nodes) == sorted(claim.node for claim in claims) == names
        assert not [node for node in nodes if "exclude-from" in str(node["metadata"]["labels"])]
        assert not [taint for node in nodes for taint in node["spec"].get("taints", ()) if taint != POOL_TAINT]
        assert self.invariants.violations == [], self._story()

    def _deliver(self):
        for function, payload in self.loop.box.due():
            self._invoke(function, payload)

    def _invoke(self, function, payload=None):
        self.loop.lambdas.invoke_async(function, payload or self.loop.box.bus.tick())
        self.loop.await_scheduler()
        self.invariants.check_instances()

    def _story(self):
        hidden = ("level", "timestamp", "request_id")
        lines = [
            {k: v for k, v in line.items() if k not in hidden} for line in self.loop.lambdas.output if "message" in line
        ]
        return "\n".join(map(str, [self.faults.struck, *lines[-40:], self.loop.box.state().disruptions]))
