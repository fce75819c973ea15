"""A cluster with every policy on, and an event that sets one of them to work."""

from tests.documents import (
    CAPACITY_TYPE,
    ZONE,
    cluster,
    consolidating,
    daemon_set,
    deployment,
    needs,
    node_class,
    node_pool,
    pod_budget,
)
from tests.faults.scenarios import POOL_TAINT, TYPES, Run, Size
from tests.invariants import PROTECTION, SURGE

EVENTS = ("drift", "sleep", "spot share", "daemon set", "zone", "more room")
_NODE_LIMIT = 6
_DRAIN_SECONDS = 120
_ALWAYS = {"from": "* * * * *", "until": "0 0 29 2 *", "pools": ["default"], "drainTimeout": f"{_DRAIN_SECONDS}s"}
_NEVER = _ALWAYS | {"from": "0 0 29 2 *", "until": "* * * * *"}


class PolicyRun(Run):
    """`checkout` has one replica and surges. It nearly fills a node, beside which there is headroom."""

    def __init__(self, loop, event, seed):
        self.loop, self.scenario, self.size = loop, event, Size(3)
        loop.start(*self._manifests(), types=TYPES[:1])
        checkout = deployment("checkout", 1, "1200m", annotations={SURGE: "true"})
        loop.submit(checkout, pod_budget("checkout", minAvailable=1), pending=1)
        loop.settle(lambda: loop.running() and all(c.ready_at for c in loop.box.state().claims), tick=["provision"])
        loop.minute()
        self._home = loop.running()[0]["spec"]["nodeName"]
        self._watch(seed, _NODE_LIMIT)

    def begin(self):
        loop = self.loop
        if self.scenario == "drift":
            loop.redeploy(*self._manifests(), node_class(tags={"new": "yes"}))
        elif self.scenario == "sleep":
            self.invariants.involuntary |= {machine.hostname: float("inf") for machine in self._in("default")}
            loop.redeploy(*self._manifests(sleep=_ALWAYS))
        elif self.scenario == "spot share":
            loop.redeploy(*self._manifests(floor=100))
        elif self.scenario == "daemon set":
            there = {"kubernetes.io/hostname": self._home}
            loop.apply(deployment("ledger", 1, "10m", annotations={PROTECTION: "true"}, nodeSelector=there))
            loop.await_scheduler()
            loop.apply(daemon_set("agent", "760m", nodeSelector=there))
            loop.wait(loop.unschedulable)
        elif self.scenario == "zone":
            loop.redeploy(*self._manifests(leave=[self._zone]))
        else:
            loop.redeploy(*self._manifests(replicas=2, headroom=2))

    def is_done(self):
        loop, state = self.loop, self.loop.box.state()
        if state.disruptions or state.launches or not all(claim.ready_at for claim in state.claims):
            return False
        sizes, pods = (len(self._in("default")), len(self._in("fixed"))), loop.kube.pods()
        if self.scenario == "sleep":
            return sizes == (0, 1)
        reached = {
            "drift": lambda: not any(machine in loop.alive() for machine in self._old),
            "spot share": lambda: {machine.capacity_type for machine in loop.alive()} == {"on-demand"},
            "daemon set": lambda: [each["spec"]["nodeName"] for each in loop.ready("agent")] == [self._home],
            "zone": lambda: all(node["metadata"]["labels"][ZONE] != self._zone for node in loop.kube.nodes()),
            "more room": lambda: sizes == (3, 2),
        }
        is_whole = len(loop.ready("checkout")) == 1 and len(pods) == len(loop.running()) and "detached" not in str(pods)
        return is_whole and sizes[0] >= 2 and sizes[1] >= 1 and reached[self.scenario]()

    @property
    def _zone(self):
        return self._old[0].zone

    def _in(self, pool):
        ids = {claim.instance_id for claim in self.loop.box.state().claims if claim.pool == pool}
        return [machine for machine in self.loop.alive() if machine.instance_id in ids]

    def _manifests(self, sleep=_NEVER, floor=2, leave=(), replicas=1, headroom=1):
        buffers = [{"replicas": headroom, "requests": {"cpu": "1200m"}}]
        settings = cluster(
            limits={"nodes": _NODE_LIMIT, "hourlyCost": 1},
            sleep=[sleep],
            commitments=[{"family": "c7i", "discountPercent": 30, "hourlyCost": 0.1}],
            surge={"namespaces": ["default"]},
            rollout={"minImageAge": "72h", "canary": "1m", "makeRoomForDaemonSets": True},
            zones={"leave": list(leave), "followZonalShift": True},
            pools={"default": {"spotPercent": 50, "onDemandFloor": floor, "headroom": buffers}},
        )
        both = [needs(CAPACITY_TYPE, "In", "spot", "on-demand")]
        fixed = node_pool(
            "fixed", replicas=replicas, template={"taints": [POOL_TAINT]}, disruption={"budgets": [{"nodes": "1"}]}
        )
        return settings, consolidating(requirements=both, budgets=["1"]), fixed
