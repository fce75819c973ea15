"""A fleet of Deployments of many sizes, and an event that changes it."""

import random

from tests.documents import CAPACITY_TYPE, cluster, consolidating, deployment, needs, pod_budget, spread
from tests.faults.scenarios import NOTICE_SECONDS, Run

EVENTS = ("scale-down", "scale-up", "interruption", "drift")
_QUIET_MINUTES = 2
_MOST_MINUTES = 40


class FleetRun(Run):
    """Each Deployment has about ten replicas. The pool has no limit, and consolidates at once."""

    def __init__(self, loop, event, deployments, seed, placement):
        self.loop, self.scenario, self._draw = loop, event, random.Random(seed)
        self._budget = self._draw.choice(["10%", "50%", "100%"])
        capacity_type = "spot" if event == "interruption" else "on-demand"
        self._pool = consolidating(requirements=[needs(CAPACITY_TYPE, "In", capacity_type)], budgets=[self._budget])
        self._replicas = {f"app{index}": self._draw.randint(4, 16) for index in range(deployments)}
        self._workloads = [each for name in self._replicas for each in self._workload(name)]
        self._changed_at, self._fleet, self._warned = 0, [], []
        steered = ["default"] if placement == "bind" and seed % 2 == 0 else []
        self._cluster = cluster(placement=placement, steerScaleIn={"namespaces": steered})
        loop.start(self._cluster, self._pool)
        self._watch(seed, budget=self._budget)

    def populate(self):
        """Starts the Deployments and lets the fleet come to rest, unless that is the event."""
        if self.scenario != "scale-up":
            self._start_workloads()
            self._converge()
            self._old = self.loop.alive()

    def begin(self):
        loop = self.loop
        self._changed_at = self.minutes
        if self.scenario == "scale-up":
            self._start_workloads()
        elif self.scenario == "scale-down":
            self._replicas = {
                name: round(count * self._draw.uniform(0.3, 0.7)) for name, count in self._replicas.items()
            }
            loop.rescale(**self._replicas)
        elif self.scenario == "interruption":
            self._warned = self._draw.sample(self._old, len(self._old) // 3 + 1)
            for machine in self._warned:
                self.invariants.involuntary[machine.hostname] = int(loop.clock.now()) + NOTICE_SECONDS
                loop.box.warn_spot(machine.instance_id)
            self._deliver()
        else:
            self._pool["spec"]["template"]["metadata"]["labels"] = {"drifted": "yes"}
            self._warned = self._old
            loop.redeploy(self._cluster, self._pool)

    def minute(self):
        super().minute()
        fleet = [machine.instance_id for machine in self.loop.alive()]
        if fleet != self._fleet or not self._is_clear():
            self._fleet, self._changed_at = fleet, self.minutes

    def is_done(self):
        running = [pod for pod in self.loop.running() if pod["metadata"]["labels"]["app"] in self._replicas]
        is_quiet = self.minutes >= self._changed_at + _QUIET_MINUTES
        has_left = all(machine.ended_at for machine in self._warned)
        return is_quiet and has_left and len(running) == sum(self._replicas.values())

    def _converge(self):
        """Comes to rest, and again after an hour and every back-off, as a wait may have held a consolidation back."""
        for waits in range(6):
            before = self._fleet
            self.run_for(_MOST_MINUTES if self._fleet else 5)
            if self.is_done():
                self.invariants.check_cost_at_rest()
            if waits and self.is_done() and before == self._fleet and not self._backoff_seconds():
                return
            self.loop.clock.jump(max(3600, self._backoff_seconds()))
            self._changed_at = self.minutes - _QUIET_MINUTES + 1
        raise AssertionError(self._story())

    def _start_workloads(self):
        self.loop.apply(*self._workloads)
        self.loop.await_scheduler()

    def _workload(self, name):
        draw = self._draw
        millicores = draw.choices([100, 250, 500, 1000, 2000], [4, 6, 5, 3, 2])[0]
        memory = f"{millicores * draw.choice([1, 2, 4, 8])}Mi"
        spreads = [spread(name)] if draw.random() < 0.15 else []
        yield deployment(name, self._replicas[name], f"{millicores}m", memory, topologySpreadConstraints=spreads)
        if draw.random() < 0.3:
            yield pod_budget(name, maxUnavailable="34%")
