"""Drives the shared sandbox one step at a time."""

import contextlib
import threading
import time

from botocore.exceptions import ReadTimeoutError
from msgspec.structs import replace

from joiner.kube import image_pulls
from joiner.kube.transport import KubeError
from joiner.planning import growth
from joiner_functions import wiring
from joiner_sandbox.calls import Invocation
from joiner_sandbox.control_plane import SERVES_DRA
from joiner_sandbox.kube_client import collection_of, path_of
from joiner_sandbox.kubelet import volumes
from tests import documents, karpenter

_A_MONDAY = 4 * 86400
TIMEOUT_SECONDS = 60  # only ever reached by a failing test
_CONTROLLERS = [f"/apis/apps/v1/{kind}" for kind in ("deployments", "replicasets", "daemonsets", "statefulsets")]
_CONTROLLERS += ["/apis/batch/v1/cronjobs", "/apis/batch/v1/jobs"]
_CLEARED = [
    *_CONTROLLERS,
    *("/apis/policy/v1/poddisruptionbudgets", "/api/v1/pods", "/api/v1/persistentvolumeclaims"),
    *("/api/v1/persistentvolumes", "/apis/storage.k8s.io/v1/storageclasses", "/apis/storage.k8s.io/v1/csinodes"),
    *("/apis/storage.k8s.io/v1/volumeattachments", "/api/v1/nodes", "/api/v1/events"),
    *("/api/v1/limitranges", "/api/v1/podtemplates"),
]
_DRA_KINDS = ("resourceclaims", "resourceclaimtemplates", "resourceslices", "deviceclasses")
_CLEARED += [f"/apis/resource.k8s.io/v1/{kind}" for kind in _DRA_KINDS if SERVES_DRA]


DISRUPTED = "karpenter.sh/disrupted"


def _is_running_or_unschedulable(pod):
    is_refused = any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ()))
    is_held = bool(pod["metadata"].get("finalizers"))
    return (is_refused or pod["status"]["phase"] == "Running") and (
        is_held or "deletionTimestamp" not in pod["metadata"]
    )


class Loop:
    def __init__(self, box):
        self.box, self.kube, self.clock, self.lambdas = box, box.kube, box.clock, box.lambdas
        self._threads, self._errors = [], []

    def start(self, *manifests, refresh=True, types=documents.SMALL_CATALOG):
        """Deploys Joiner, with the default pool if none is given, and caches the catalogue."""
        has_pool = any(each["kind"] in ("NodePool", "Provisioner") for each in manifests)
        self.box.install(documents.read(*manifests, *([] if has_pool else [documents.node_pool()])).config, types)
        if refresh:
            self.box.tick("consolidate")

    def apply(self, *objects):
        return [self.kube.create(each) for each in objects]

    def await_bound_claims(self):
        def are_bound():
            claims = self.kube.items("/api/v1/persistentvolumeclaims")
            late = [
                claim for claim in claims if claim["spec"].get("volumeName") and claim["status"]["phase"] != "Bound"
            ]
            for claim in late:  # the controller may have seen it before its volume, and would look again in 15 s
                path = path_of(claim | {"apiVersion": "v1", "kind": "PersistentVolumeClaim"})
                self.kube.patch(path, {"metadata": {"annotations": {"nudged": str(time.time())}}})
            return not late

        self.wait(are_bound)

    def submit(self, *objects, pending):
        """Applies workloads, and waits until the real scheduler has found that many pods unschedulable."""
        self.apply(*objects)
        self.wait(lambda: len(self.unschedulable()) == pending)

    def run_fleet(self, *objects, pods):
        self.submit(*objects, pending=pods)
        self.settle(lambda: len(self.running()) == pods and self.claims_settled(), tick=["provision"])

    def wait(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (result := condition()):
            assert not self._errors
            assert time.monotonic() < deadline, [line for line in self.lambdas.output if "message" in line][-15:]
            time.sleep(0.03)
        return result

    def settle(self, condition, tick=()):
        """Boots instances and delivers events until the condition holds."""

        def step():
            self.box.tick(*tick)
            self.box.kubelets.boot()
            volumes.provision(self.kube)
            self.box.deliver()
            return condition()

        return self.wait(step)

    def minute(self):
        """One tick, and all that follows from it at once."""
        self.clock.jump(60)
        self.box.tick("provision", "consolidate")
        while (booted := self.boot()) or not self.box.bus.deliveries.empty():
            self.await_scheduler()
            self.box.deliver()
            self.box.tick("provision")
            if booted:
                self.await_binding()
        self.await_scheduler()

    def boot(self):
        """Returns the nodes that have registered, once Kubernetes has seen that they are Ready."""
        names = {
            each.hostname for each in self.box.kubelets.boot() if each.instance_id not in self.box.kubelets.failures
        }

        def are_seen():
            own = (node for node in self.kube.nodes() if node["metadata"]["name"] in names)
            return not any("node.kubernetes.io/not-ready" in str(node["spec"]) for node in own)

        return names and self.wait(are_seen) and names

    def await_binding(self):
        """Waits for the scheduler to retry the Unschedulable pods. Some may rightly stay so, hence the time limit."""
        limit = time.monotonic() + 2
        self.wait(lambda: not self.unschedulable() or time.monotonic() > limit)

    def minutes_until(self, condition, most=20):
        for _ in range(most):
            self.minute()
            if condition():
                return
        raise AssertionError([line for line in self.lambdas.output if "message" in line][-15:])

    def await_scheduler(self):
        """Waits until every Deployment has its pods, and each pod is running or unschedulable."""

        def is_done():
            wanted = sum(each["spec"]["replicas"] for each in self.kube.items("/apis/apps/v1/deployments"))
            pods = [pod for pod in self.kube.pods() if pod["status"]["phase"] != "Succeeded"]
            pods = [pod for pod in pods if pod["metadata"]["namespace"] != image_pulls.NAMESPACE]  # those end as Failed
            owners = [each["kind"] for pod in pods for each in pod["metadata"].get("ownerReferences", ())]
            return owners.count("ReplicaSet") == wanted and all(map(_is_running_or_unschedulable, pods))

        self.wait(is_done)

    def jump_to(self, moment):
        """Moves the clock to the next time that is this many seconds after the start of a Monday in UTC."""
        self.clock.jump((moment - (self.clock.now() - _A_MONDAY)) % (7 * 86400))

    def mark_as_grown(self, pool="default"):
        """Stores a growth of the pool. A test cannot cause one once its clock is ahead of the pods' timestamps."""
        moment = replace(documents.snapshot_of(), now=self.clock.now(), state=self.box.state())
        self.box.table.write(list(growth.records_of(moment, {pool})))

    def redeploy(self, *manifests):
        self.box.deploy(documents.read(*manifests).config)

    def rescale(self, **replicas):
        for name, count in replicas.items():
            self.kube.scale(name, count)
        self.await_scheduler()

    def types(self):
        return sorted(machine.description["InstanceType"] for machine in self.alive())

    def evicted(self):
        return [line["pod"] for line in self.lambdas.logs("Pod evicted")]

    def tainted(self):
        nodes = self.kube.nodes()
        return [n["metadata"]["name"] for n in nodes if DISRUPTED in [t["key"] for t in n["spec"].get("taints", ())]]

    def is_at_rest(self):
        return not (self.box.state().disruptions or self.unschedulable()) and self.claims_settled()

    def in_background(self, function, payload=None):
        def run():
            try:
                self.lambdas.invoke(function, payload or self.box.bus.tick())
            except Exception as error:
                self._errors.append(error)

        self._threads.append(thread := threading.Thread(target=run))
        thread.start()
        return thread

    def runtime_of(self, function):
        return wiring.runtime_for(function, Invocation(function, self.clock))

    def watch(self):
        self.in_background("watch")
        self.wait(lambda: self.lambdas.logs("Watching"))

    def on_call(self, name, action, answered=False, times=1):
        """Runs `action(invocation)` at the next calls whose name starts with `name`."""
        left = [times]

        def hook(call):
            if left[0] and call.answered == answered and call.name.startswith(name):
                left[0] -= 1
                action(call.invocation)

        self.lambdas.hooks.append(hook)

    def time_out(self, name, answered=False, times=1):
        def fail(_):
            raise KubeError(0, "timed out") if " " in name else ReadTimeoutError(endpoint_url="loopback")

        self.on_call(name, fail, answered, times)

    def crash_at(self, name, answered=False):
        self.on_call(name, lambda invocation: setattr(invocation, "killed", True), answered)

    @contextlib.contextmanager
    def recording(self):
        calls = []
        self.lambdas.hooks.append(hook := lambda call: call.answered or calls.append(call.name))
        yield calls
        self.lambdas.hooks.remove(hook)

    @property
    def fleets(self):
        return self.box.account.fleets

    def launched(self):
        return list(self.fleets.machines.values())

    def alive(self):
        return [machine for machine in self.launched() if machine.ended_at is None]

    def unschedulable(self):
        return [
            pod
            for pod in self.kube.pods()
            if any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ()))
        ]

    def running(self):
        pods = self.kube.pods()
        return [
            pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        ]

    def ready(self, app):
        own = (pod for pod in self.running() if pod["metadata"].get("labels", {}).get("app") == app)
        return [pod for pod in own if {c["type"]: c["status"] for c in pod["status"]["conditions"]}["Ready"] == "True"]

    def reasons(self):
        return [line["reason"] for line in self.lambdas.logs("Removal planned")]

    def claims_settled(self):
        return all(claim.ready_at and not claim.shapes for claim in self.box.state().claims)

    def node(self, name):
        return self.kube.get(f"/api/v1/nodes/{name}")

    def taints(self, name):
        return [taint["key"] for taint in self.node(name)["spec"].get("taints", ())]

    def events(self, reason):
        ours = (each for each in self.kube.items("/api/v1/events") if each["source"].get("component") == "joiner")
        return [each for each in ours if each["reason"] == reason]

    def empty(self, *deployments):
        """Scales to zero, and lets consolidate see the nodes empty for longer than consolidateAfter."""
        for name in deployments:
            self.kube.scale(name, 0)
        self.wait(lambda: not [pod for pod in self.kube.pods() if pod["metadata"]["labels"]["app"] in deployments])
        self.box.tick("consolidate")
        self.clock.jump(61)

    def reset(self):
        self.lambdas.kill_all()
        for thread in self._threads:
            thread.join()
        karpenter.clear(self)
        self.clear_cluster()
        assert not self._errors

    def clear_cluster(self):
        def clear():
            found = False
            for collection in _CLEARED:
                listing = self.kube.get(collection)
                items = [
                    item | {"apiVersion": listing["apiVersion"], "kind": listing["kind"][:-4]}
                    for item in listing["items"]
                ]
                found = found or (items and "events" not in collection)
                for scope in set(map(collection_of, items)):
                    self.kube.unless_gone("DELETE", scope, {"gracePeriodSeconds": 0})
                for item in (item for item in items if item["metadata"].get("finalizers")):
                    self.kube.unless_gone("PATCH", path_of(item), {"metadata": {"finalizers": None}})
            return not found

        self.wait(clear)
