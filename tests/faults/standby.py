"""A standby node's whole life: it is launched, stopped and started, and its successor drifts and is replaced."""

from tests.documents import cluster, deployment, node_pool
from tests.faults.scenarios import TYPES, Run, Size


def _with_standby(image, placement):
    standby = {"nodes": 1, "instanceType": "c7i.large", "images": [image]}
    return cluster(placement=placement, pools={"default": {"standby": standby}})


class StandbyRun(Run):
    """Each stage begins once one standby node has stopped and nothing else is under way."""

    def __init__(self, loop, seed=0, placement="scheduler"):
        self.loop, self.scenario, self.size = loop, "standby", Size(nodes=3)  # the size only sets its patience
        pool = node_pool(limits={"nodes": 2}, disruption={"consolidationPolicy": "WhenEmpty", "consolidateAfter": "0s"})
        loop.start(cluster(placement=placement), pool, types=TYPES)
        self._stages = [
            lambda: loop.redeploy(_with_standby("app:1", placement), pool),
            lambda: (loop.apply(deployment("web", 1, "1")), loop.await_scheduler()),
            lambda: loop.redeploy(_with_standby("app:2", placement), pool),
        ]
        self._watch(seed, node_limit=2)

    def begin(self):
        self._stages.pop(0)()

    def minute(self):
        super().minute()
        if self._stages and self._is_at_rest():
            self._stages.pop(0)()

    def is_done(self):
        return not self._stages and self._is_at_rest()

    def _is_at_rest(self):
        loop, state = self.loop, self.loop.box.state()
        wanted = loop.box.config.cluster.standby["default"].images_digest
        has_standby = [(claim.phase, claim.images_digest) for claim in state.standby_claims] == [("stopped", wanted)]
        pods = len(loop.kube.items("/apis/apps/v1/deployments"))
        states = sorted(machine.is_stopped for machine in loop.alive())
        return has_standby and self._is_clear() and len(loop.running()) == pods and states == [False] * pods + [True]
