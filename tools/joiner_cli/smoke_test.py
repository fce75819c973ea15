"""`joiner doctor --smoke`: launches one real node, tainted to keep workloads off, runs a pod there and removes it.

If the cluster has a standby node, it then starts and removes that too, to compare the two times.
"""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from joiner.aws import fleet, instances
from joiner.aws.clients import Aws, Json
from joiner.kube.image_pulls import RESTRICTED_CONTEXT
from joiner.kube.transport import KubeError
from joiner.model.ec2.catalog import ON_DEMAND
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import equal_to
from joiner.model.k8s.taints import Taint
from joiner.model.records.node_claims import JOIN_SECONDS, NodeClaim, NodeClaimPhase
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.nodeclaim import transitions
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim import launch, starts
from joiner.workflows.observe.snapshot import observe
from joiner.workflows.runtime.cache import TtlCache
from joiner.workflows.runtime.cooldowns import Cooldowns
from joiner.workflows.runtime.leased_pass import PROVISION, run_under_lease
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Telemetry
from joiner_cli import pause
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.dry_run import PROBE_POD
from joiner_cli.eks_cluster import EksCluster

_SMOKE_TAINT = Taint("joiner.dev/smoke", "NoSchedule")
_PROTECTION = {labels.DO_NOT_DISRUPT: "true"}  # or the node would be removed at once, as empty and drifted
_PODS_PATH = "/api/v1/namespaces/default/pods"
_POLL_SECONDS = 2

Value = TypeVar("Value")


class _RecordingAws(Aws):
    """AWS clients that remember the last CreateFleet request, so that it can be sent again."""

    fleet_request: Json | None = None

    def call(self, service: str, operation: str, /, **parameters: Any) -> Json:
        if operation == "create_fleet":
            self.fleet_request = parameters
        return super().call(service, operation, **parameters)


class SmokeTest:
    """One run of the smoke test.

    The launch is made from this process but recorded like any other. So it is the deployed functions that register the
    node, drain it and terminate its instance.
    """

    def __init__(self, eks: EksCluster, joiner: Deployed, say: Callable[[str], None]) -> None:
        self._eks = eks
        self._joiner = joiner
        self._say = say
        self._aws = _RecordingAws(joiner.aws.session)
        self._log = io.StringIO()  # shown only if the launch fails
        self._claim_id = ""
        clock = joiner.clock
        telemetry = Telemetry(eks.name, "doctor", "", self._log)
        self._runtime = Runtime(
            joiner.settings, clock, self._aws, eks.transport, TtlCache(clock), Cooldowns(clock), telemetry, math.inf
        )

    def run(self, image: str) -> Iterator[tuple[str, str]]:
        """Yields each step's name and result. If a step fails, starts the node's removal and then raises."""
        if self._joiner.settings.shadow or self._joiner.table.pauses().stops_launches(self._joiner.clock.now()):
            raise CommandError("Joiner is in shadow mode or paused, so it would not finish a node")
        claim = self._wait_for(
            "the lease", 60, lambda: run_under_lease(self._runtime, PROVISION, self._launch, repeats=0)
        )
        try:
            yield "launch", f"{claim.instance_id}, {claim.offering.instance_type if claim.offering else ''}"
            yield "repeated ClientToken", self._repeat_request(claim)
            node = self._wait_for("the node to be ready", JOIN_SECONDS, lambda: self._ready_node(claim))
            launch_seconds = self._joiner.clock.now() - claim.created_at
            yield "join", f"{node} was ready {launch_seconds:.0f} s after its launch"
            self._run_pod(f"joiner-smoke-{claim.instance_id}", node, image)
            yield "pod", "it was scheduled, and ran"
        finally:
            self._delete_node(claim)
        self._wait_for("the drain", 600, lambda: self._runtime.table.get(NodeClaim, claim.id) is None)
        yield "drain and termination", "the pod, the instance and the Node have gone"
        if _stopped_node(self._runtime.table.read()):
            yield from self._time_start(launch_seconds)

    def _time_start(self, launch_seconds: float) -> Iterator[tuple[str, str]]:
        """Starts a standby node, waits until it is ready, and removes it. Joiner launches another in its place."""
        claim = self._wait_for(
            "the lease", 60, lambda: run_under_lease(self._runtime, PROVISION, self._start, repeats=0)
        )
        try:
            node = self._wait_for("the standby node to be ready", JOIN_SECONDS, lambda: self._ready_node(claim))
            seconds = self._joiner.clock.now() - claim.created_at
            compared = f"{seconds:.0f} s after its start, where the new node took {launch_seconds:.0f} s"
            yield "standby", f"{node} was ready {compared}"
        finally:
            self._delete_node(claim)
        self._wait_for("its removal", 600, lambda: self._runtime.table.get(NodeClaim, claim.id) is None)

    def _start(self, runtime: Runtime, lease: Lease) -> NodeClaim:
        """Starts a standby node under the lease, tainted and protected as the new node was."""
        snapshot = observe(runtime, lease).snapshot
        stopped = _stopped_node(snapshot.state)
        if stopped is None:
            raise CommandError("pending pods have just taken the last standby node")
        claim = transitions.in_service(stopped, (), runtime.clock.now())
        claim = replace(claim, taints=(*claim.taints, _SMOKE_TAINT), annotations=claim.annotations | _PROTECTION)
        starts.start(runtime, lease, snapshot, [claim])
        stored = runtime.table.get(NodeClaim, claim.id)
        if stored and stored.is_standby:
            lease.commit([replace(stored, taints=stopped.taints, annotations=stopped.annotations)])
            raise CommandError(f"EC2 did not start {claim.instance_id}: {self._log.getvalue().strip()[-600:]}")
        return claim

    def _launch(self, runtime: Runtime, lease: Lease) -> NodeClaim:
        """Launches the node under the lease, and returns its NodeClaim."""
        observed, class_user_data, _ = observe(runtime, lease)
        if self._claim_id:
            # An earlier attempt lost the lease part way. Finish that launch, or its node would be left behind.
            launch.resend_unanswered(runtime, lease, observed)
            if claim := runtime.table.get(NodeClaim, self._claim_id):
                return claim
        snapshot = _needing_one_node(observed)
        plan = planner.plan_launches(snapshot)
        if not plan.launch:
            raise CommandError(f"no node can be launched: {plan.unschedulable[0].reason}")
        (batch,) = launch.batched(plan.launch)
        (self._claim_id,) = batch.by_claim
        launch.start(runtime, lease, snapshot, [batch], class_user_data)
        claim = runtime.table.get(NodeClaim, self._claim_id)
        if claim is None or not claim.instance_id:
            raise CommandError(f"EC2 launched nothing: {self._log.getvalue().strip()[-600:]}")
        return claim

    def _repeat_request(self, claim: NodeClaim) -> str:
        """Sends the CreateFleet request again, and checks that EC2 answers with the same instance and no other."""
        response = fleet.send(self._aws, self._aws.fleet_request or {})
        instance_ids = [instance.instance_id for instance in response.instances]
        for extra in set(instance_ids) - {claim.instance_id}:
            instances.terminate(self._aws, extra)  # safe without a drain: it is seconds old, and has no NodeClaim
        if instance_ids != [claim.instance_id]:
            received = instance_ids or [error.message for error in response.errors]
            raise CommandError(
                f"a repeated ClientToken gave {received}, and Joiner relies on its giving {claim.instance_id}"
            )
        return "EC2 launched nothing more, and named the same instance"

    def _ready_node(self, claim: NodeClaim) -> str:
        """Returns the name of the NodeClaim's Node, or "" while the NodeClaim has none."""
        current = self._runtime.table.get(NodeClaim, claim.id)
        if current is None:
            raise CommandError(f"{claim.instance_id} ended before it joined")
        return current.node

    def _run_pod(self, name: str, node: str, image: str) -> None:
        """Creates a pod for the node, and waits until the pod is running."""
        self._eks.kube("POST", _PODS_PATH, _pod_manifest(name, node, image))

        def is_running() -> bool:
            return bool(self._eks.kube("GET", f"{_PODS_PATH}/{name}")["status"]["phase"] == "Running")

        self._wait_for("the pod to run", 300, is_running)

    def _delete_node(self, claim: NodeClaim) -> None:
        """Deletes the Node, so that Joiner drains it. With no Node, Joiner terminates the instance at its deadline."""
        with contextlib.suppress(KubeError):
            for node in self._runtime.kube.nodes():
                if node.instance_id == claim.instance_id:
                    self._eks.kube("DELETE", f"/api/v1/nodes/{node.name}")
                    pause.wake(self._joiner, self._say)

    def _wait_for(self, description: str, seconds: float, probe: Callable[[], Value | None]) -> Value:
        """Polls until `probe` gives a true value, and returns that value. Raises CommandError after `seconds`."""
        self._say(f"Waiting for {description}")
        deadline = self._joiner.clock.now() + seconds
        while not (result := probe()):
            if self._joiner.clock.now() > deadline:
                raise CommandError(f"gave up waiting for {description} after {seconds:.0f} s")
            self._joiner.clock.sleep(_POLL_SECONDS)
        return result


def _stopped_node(state: State) -> NodeClaim | None:
    leaving = {disruption.target.instance_id for disruption in state.disruptions}
    stopped = (claim for claim in state.standby_claims if claim.phase is NodeClaimPhase.STOPPED)
    return next((claim for claim in stopped if claim.instance_id not in leaving), None)


def _needing_one_node(observed: Snapshot) -> Snapshot:
    """Returns the snapshot changed so that its plan is a single tainted node, for the probe pod."""
    probe = PROBE_POD
    if stopped := _stopped_node(observed.state):  # so that the two times are for the same kind of node
        alike = {key: stopped.labels[key] for key in (labels.NODE_POOL, labels.INSTANCE_TYPE)}
        selector = equal_to(alike | {labels.CAPACITY_TYPE: ON_DEMAND})
        probe = replace(probe, shape=replace(probe.shape, node_affinity=(selector,)))
    pools = tuple(
        replace(pool, taints=(*pool.taints, _SMOKE_TAINT), annotations=pool.annotations | _PROTECTION, min_values={})
        for pool in observed.pools
        if pool.replicas is None  # a static pool would remove one of its nodes to make up for the new node
    )
    # No existing node may take the probe pod, so none is Ready and none is still joining.
    nodes = tuple(replace(node, ready=False) for node in observed.nodes)
    claims = tuple(replace(claim, phase=NodeClaimPhase.READY) for claim in observed.state.claims)
    return replace(
        observed,
        cluster=replace(observed.cluster, buffers=()),
        pools=pools,
        pods=(probe,),
        nodes=nodes,
        state=replace(observed.state, claims=claims, disruptions=()),
    )


def _pod_manifest(name: str, node: str, image: str) -> Json:
    """Returns a pod that kube-scheduler must bind to the node, and that the restricted Pod Security level admits."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    spec = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "pause", "image": image, "securityContext": RESTRICTED_CONTEXT}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
