"""A ProvisioningRequest's whole life: a partial launch is given back, a whole one is booked, and no pod comes."""

from tests import batch as b
from tests.documents import cluster
from tests.faults.scenarios import Run, Size


class RequestRun(Run):
    """EC2 has no node for the second pod set until the first one's have been given back."""

    def __init__(self, loop, seed=0):
        self.loop, self.scenario, self.size = loop, "request", Size(nodes=3)  # the size only sets its patience
        pool = b.pool("g5", "c7i", limits={"nodes": 3}, disruption={"consolidateAfter": "Never"})
        loop.start(cluster(), pool, types=("g5.xlarge", "c7i.xlarge"))
        self._request = b.request("job", train=2, feed=1)
        b.define(loop, self._request)
        loop.kube.call("DELETE", "/apis/autoscaling.x-k8s.io/v1/namespaces/default/provisioningrequests")
        self._has_skipped_booking = False
        self._watch(seed, node_limit=3, budget="100%")  # no budget limits the return of a node that ran no pod

    def begin(self):
        loop = self.loop
        loop.fleets.sold_out = lambda kind, *_: kind == "c7i.xlarge" and not any(m.ended_at for m in loop.launched())
        loop.fleets.stock = lambda kind, zone: 2 * zone.endswith("a") if kind == "g5.xlarge" else None
        loop.apply(b.pod_template("train"), b.pod_template("feed", "3", None), self._request)

    def minute(self):
        super().minute()
        loop = self.loop
        if not self._has_skipped_booking and b.is_true(loop, self._request, "Provisioned"):
            assert loop.types() == ["c7i.xlarge", "g5.xlarge", "g5.xlarge"], self._story()
            self._has_skipped_booking = True
            loop.clock.jump(600)
        elif not loop.alive():
            loop.clock.jump(self._backoff_seconds())

    def is_done(self):
        return self._is_clear() and not self.loop.alive() and b.is_true(self.loop, self._request, "BookingExpired")
