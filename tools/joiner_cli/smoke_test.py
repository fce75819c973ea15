"""Trying a launch for `joiner doctor`: as a dry run, or for real with one node that no workload can land on."""

import contextlib
import io
import math
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from joiner.aws import fleet, instances, templates
from joiner.aws.clients import Aws, AwsError, Json
from joiner.bootstrap import user_data
from joiner.kube.transport import KubeError
from joiner.model import allocatable
from joiner.model.config.cluster import Cluster, Config
from joiner.model.config.node_class import ResolvedClass
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import Catalog
from joiner.model.ec2.create_fleet import Override
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB, PODS
from joiner.model.k8s.taints import Taint, Toleration
from joiner.model.records.node_claims import JOIN_SECONDS, NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.state import bucket
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim import launch
from joiner.workflows.observe.snapshot import observe
from joiner.workflows.runtime.cache import TtlCache
from joiner.workflows.runtime.cooldowns import Cooldowns
from joiner.workflows.runtime.leased_pass import PROVISION, run_under_lease
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Telemetry
from joiner_cli import pause
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.survey import Survey
from joiner_local import bundled_types

SMOKE = Taint("joiner.dev/smoke", "NoSchedule")
_SHAPE = PodShape(((CPU, 10), (MEMORY, 16 * MIB), (PODS, 1)), tolerations=(Toleration(operator="Exists"),))
_POD = Pod("default", "joiner-smoke", _SHAPE, unschedulable=True)
_POLL_SECONDS = 2

Value = TypeVar("Value")


def dry_run(
    survey: Survey,
    config: Config,
    resolved: dict[str, ResolvedClass],
    pool: NodePool,
    joiner: Deployed | None,
    now: float,
) -> str | None:
    """What is wrong, if anything. A dry run needs a launch template, so one is made and deleted."""
    stored = bucket.read_catalog(joiner.aws, joiner.settings.bucket) if joiner else None
    catalog = stored or Catalog(bundled_types.types(sorted({each.zone for each in resolved[pool.node_class].subnets})))
    # The question is whether EC2 would launch, so no mode, limit or policy has a say.
    own_cluster = config.cluster
    cluster = Cluster(
        own_cluster.name,
        survey.aws.region,
        version=own_cluster.version,
        prefix_delegation=own_cluster.prefix_delegation,
        ipv6=survey.plane.ipv6,
        deployment=own_cluster.deployment,
    )
    snapshot = Snapshot(
        now, cluster, (replace(pool, limits={}, replicas=None),), config.classes, resolved, catalog, pods=(_POD,)
    )
    if not (plan := planner.plan_launches(snapshot)).launch:
        return plan.unschedulable[0].pools[pool.name]
    node_template, (node,) = snapshot.node_templates[pool.name], plan.launch
    offering, node_class = node.offerings[0], node_template.node_class
    kind, image = catalog.types[offering.instance_type], node_template.image(catalog.types[offering.instance_type])
    assert image is not None
    kubelet, own = allocatable.kubelet_settings(node_class, kind, cluster), config.user_data.get(node_class.name, "")
    boot = user_data.render(node_template, node.chosen_labels, kubelet, survey.plane, own)
    profile = templates.instance_profile(joiner.settings.profile_prefix if joiner else "", node_class, cluster)
    template = templates.data(node_template, node.chosen_labels, boot, profile, offering, 0)
    if joiner is None:
        del template["IamInstanceProfile"]  # which the stack has yet to make
    name, tags = f"joiner/doctor-{uuid.uuid4().hex}", templates.pool_tags(node_template)
    override = Override(name, kind.name, offering.zone, node_template.subnets[offering.zone].id, image.id)
    market = node_template.reservation(offering) or offering.capacity_type
    templates.ensure(survey.aws, name, template, tags)
    try:
        survey.aws.call(
            "ec2",
            "create_fleet",
            DryRun=True,
            **fleet.request(name[-32:], [override], market, 1, tags, node_class.context),
        )
    except AwsError as error:
        return None if error.code == "DryRunOperation" else str(error)
    finally:
        templates.delete(survey.aws, name)
    return "EC2 did not treat the request as a dry run"


class _Recording(Aws):
    fleet_request: Json | None = None

    def call(self, service: str, operation: str, /, **parameters: Any) -> Json:
        if operation == "create_fleet":
            self.fleet_request = parameters
        return super().call(service, operation, **parameters)


class Smoke:
    """The launch is recorded like any other, so the deployed functions join the node, drain it and end it."""

    def __init__(self, survey: Survey, joiner: Deployed, say: Callable[[str], None]) -> None:
        self._survey, self._joiner, self._say, self._aws = survey, joiner, say, _Recording(joiner.aws.session)
        self._log, self._claim_id = io.StringIO(), ""
        clock, quiet = joiner.clock, Telemetry(survey.name, "doctor", "", self._log)
        self._runtime = Runtime(
            joiner.settings, clock, self._aws, survey.transport, TtlCache(clock), Cooldowns(clock), quiet, math.inf
        )

    def run(self, image: str) -> Iterator[tuple[str, str]]:
        """Yields each step and what it showed. Raises at the first that fails, once the node is on its way out."""
        if self._joiner.settings.shadow or self._joiner.table.pauses().stops_launches(self._joiner.clock.now()):
            raise CommandError("Joiner is in shadow mode or paused, so it would not finish a node")
        claim = self._await("the lease", 60, lambda: run_under_lease(self._runtime, PROVISION, self._launch, repeats=0))
        pod = f"/api/v1/namespaces/default/pods/joiner-smoke-{claim.instance_id}"
        try:
            yield "launch", f"{claim.instance_id}, {claim.offering.instance_type if claim.offering else ''}"
            yield "repeated ClientToken", self._repeat(claim)
            node = self._await("the node to be ready", JOIN_SECONDS, lambda: self._ready_node(claim))
            yield "join", f"{node} was ready {self._joiner.clock.now() - claim.created_at:.0f} s after its launch"
            self._survey.kube("POST", pod.rpartition("/")[0], _manifest(pod.rpartition("/")[2], node, image))
            self._await("the pod to run", 300, lambda: self._survey.kube("GET", pod)["status"]["phase"] == "Running")
            yield "pod", "it was scheduled, and ran"
        finally:
            self._delete_node(claim)
        self._await("the drain", 600, lambda: self._runtime.table.get(NodeClaim, claim.id) is None)
        yield "drain and termination", "the pod, the instance and the Node have gone"

    def _launch(self, runtime: Runtime, lease: Lease) -> NodeClaim:
        seen, class_user_data = observe(runtime, lease)
        if self._claim_id:  # the lease was lost part way, and a second node would be left behind
            launch.resend_unanswered(runtime, lease, seen)
            if claim := runtime.table.get(NodeClaim, self._claim_id):
                return claim
        marks = {labels.DO_NOT_DISRUPT: "true"}  # or it would go at once, as empty and drifted
        dynamic = (pool for pool in seen.pools if pool.replicas is None)  # a static one would give up a node for it
        pools = tuple(replace(p, taints=(*p.taints, SMOKE), annotations=p.annotations | marks) for p in dynamic)
        nowhere_yet = tuple(replace(node, ready=False) for node in seen.nodes)
        state = replace(
            seen.state, claims=tuple(replace(c, phase=NodeClaimPhase.READY) for c in seen.state.claims), disruptions=()
        )
        snapshot = replace(
            seen, cluster=replace(seen.cluster, buffers=()), pools=pools, pods=(_POD,), nodes=nowhere_yet, state=state
        )
        if not (plan := planner.plan_launches(snapshot)).launch:
            raise CommandError(f"no node can be launched: {plan.unschedulable[0].reason}")
        (batch,) = launch.batched(plan.launch)
        (self._claim_id,) = batch.by_claim
        launch.start(runtime, lease, snapshot, [batch], class_user_data)
        claim = runtime.table.get(NodeClaim, self._claim_id)
        if claim is None or not claim.instance_id:
            raise CommandError(f"EC2 launched nothing: {self._log.getvalue().strip()[-600:]}")
        return claim

    def _repeat(self, claim: NodeClaim) -> str:
        answer = fleet.send(self._aws, self._aws.fleet_request or {})
        ids = [each.instance_id for each in answer.started]
        for extra in set(ids) - {claim.instance_id}:
            instances.terminate(self._aws, extra)  # seconds old, and known to nothing else
        if ids != [claim.instance_id]:
            found = ids or [each.message for each in answer.refusals]
            raise CommandError(
                f"a repeated ClientToken gave {found}, and Joiner relies on its giving {claim.instance_id}"
            )
        return "EC2 launched nothing more, and named the same instance"

    def _ready_node(self, claim: NodeClaim) -> str:
        if (current := self._runtime.table.get(NodeClaim, claim.id)) is None:
            raise CommandError(f"{claim.instance_id} ended before it joined")
        return current.node

    def _delete_node(self, claim: NodeClaim) -> None:
        """An instance that has no Node is ended by Joiner at its deadline."""
        with contextlib.suppress(KubeError):
            for node in (node for node in self._runtime.kube.nodes() if node.instance_id == claim.instance_id):
                self._survey.kube("DELETE", f"/api/v1/nodes/{node.name}")
                pause.wake(self._joiner, self._say)

    def _await(self, what: str, seconds: float, probe: Callable[[], Value | None]) -> Value:
        self._say(f"Waiting for {what}")
        until = self._joiner.clock.now() + seconds
        while not (result := probe()):
            if self._joiner.clock.now() > until:
                raise CommandError(f"gave up waiting for {what} after {seconds:.0f} s")
            self._joiner.clock.sleep(_POLL_SECONDS)
        return result


def _manifest(name: str, node: str, image: str) -> Json:
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    confined: Json = {"allowPrivilegeEscalation": False, "runAsNonRoot": True, "runAsUser": 65535}
    confined |= {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}},
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "pause", "image": image, "securityContext": confined}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
