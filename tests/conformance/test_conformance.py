"""The planner against the real kube-scheduler. `make conformance` runs many more seeds than `make test` does."""

import contextlib
import itertools
import os
import random
import threading
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Offering
from joiner.model.node_template import READY_LABELS
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS
from joiner.planning import planner
from joiner.planning.nodeclaim import binding
from joiner_sandbox.kube_client import path_of
from joiner_sandbox.kubelet.volumes import csi_node
from tests import documents as d
from tests.conformance.cases import ATTACH_LIMIT, RACK, STARTUP, Case
from tests.conformance.judge import Judge, judged

RUNS, FIRST = int(os.environ.get("CONFORMANCE_RUNS", "30")), int(os.environ.get("CONFORMANCE_SEED", "0"))
SEEDS = range(FIRST, FIRST + RUNS)
LOOP_SEEDS = SEEDS[:: int(os.environ.get("CONFORMANCE_LOOP_EVERY", "10"))]  # each takes ten times as long


@pytest.fixture(scope="module")
def judge(shared_sandbox):
    overhead = {"podFixed": {"cpu": "250m", "memory": "120Mi"}}
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "sandboxed"}}
    shared_sandbox.kube.create(runtime | {"handler": "kata", "overhead": overhead})
    with contextlib.closing(Judge(shared_sandbox.plane)) as running:
        yield running


def real_node(snapshot, name, pool, chosen, offering):
    node_template, kind = snapshot.node_templates[pool], snapshot.catalog.types[offering.instance_type]
    own = node_template.node_labels(chosen, kind, offering) | READY_LABELS
    resources = {
        key: f"{amount}m" if key == "cpu" else str(amount) for key, amount in node_template.allocatable(kind).items()
    }
    taints = [{"key": taint.key, "value": taint.value, "effect": taint.effect} for taint in node_template.pool.taints]
    status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    return d.node(name, pool=None, labels=own, spec={"taints": taints}, status=status)


def create(loop, documents):
    for document in documents:
        loop.kube.create(document)
        if document["kind"] == "Node":  # admission taints it not-ready, and the controller is slow to lift that
            loop.kube.patch(path_of(document), {"spec": {"taints": document["spec"]["taints"]}})


def await_controllers(loop):
    loop.await_bound_claims()

    def have_run():
        statuses = [each["status"] for each in loop.kube.items("/apis/apps/v1/daemonsets")]
        daemons = [pod for pod in loop.kube.pods() if pod["metadata"].get("ownerReferences")] if statuses else []
        tried = [pod for pod in daemons if pod["spec"].get("nodeName") or pod["status"].get("conditions")]
        wanted = sum(each["desiredNumberScheduled"] for each in statuses)
        return all(each.get("observedGeneration") for each in statuses) and len(tried) == len(daemons) == wanted

    loop.wait(have_run)


def await_judge(loop, judge, case):
    """Waits until the second scheduler has seen every write. Its caches take writes in order, so the last will do."""
    label = {"example.com/last": case.id}
    loop.kube.patch(f"/api/v1/nodes/{loop.kube.nodes()[0]['metadata']['name']}", {"metadata": {"labels": label}})
    probe = d.pod(f"{case.id}-probe", "0", "0", nodeSelector=label, tolerations=[{"operator": "Exists"}])
    loop.kube.create(judged(probe, "nowhere"))
    loop.wait(lambda: probe["metadata"]["name"] in judge.passed)
    loop.kube.call("DELETE", path_of(probe))


def filter_results(loop, judge, pods):
    """Submits the pods in order. For each, returns the nodes that passed, or the scheduler's message if none did."""
    create(loop, [judged(pod, node) for pod, node in pods])
    names = [pod["metadata"]["name"] for pod, _ in pods]

    def every_result():
        waiting = [name for name in names if name not in judge.passed]
        refused = (
            {pod["metadata"]["name"]: pod["status"]["conditions"][0]["message"] for pod in loop.unschedulable()}
            if waiting
            else {}
        )
        found = {name: refused.get(name) or judge.passed.get(name) for name in names}
        return all(found.values()) and found

    return loop.wait(every_result)


def disagreements(loop, judge, case, snapshot, plan):
    choose, homes = random.Random(case.id).choice, {pod.name: each.node for each in plan.place for pod in each.pods}
    nodes = []
    for index, node in enumerate(plan.launch):
        name, offering = f"{case.id}-new-{index}", choose(node.offerings)  # EC2 may pick any
        limit = ATTACH_LIMIT if case.nodes else snapshot.catalog.types[offering.instance_type].ebs_attachments - 1
        nodes += [csi_node(name, limit), real_node(snapshot, name, node.pool, node.chosen_labels, offering)]
        homes |= {pod.name: name for pod in node.pods}
    if not homes:
        return {}
    create(loop, [*case.surroundings, *nodes, *case.daemon_sets])
    await_controllers(loop)
    await_judge(loop, judge, case)
    by_name = {pod["metadata"]["name"]: pod for pod in case.pods}
    order = dict.fromkeys([*(pod.name for pod in plan.binding_order), *homes])
    found = filter_results(loop, judge, [(by_name[name], homes[name]) for name in order])
    return {
        name: (homes[name], nodes)
        for name, nodes in found.items()
        if isinstance(nodes, str) or homes[name] not in nodes
    }


def planned(case):
    snapshot = d.snapshot_of(*case.pools, *case.surroundings, *case.daemon_sets, *case.pods)
    return snapshot, planner.plan(snapshot)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_scheduler_accepts_each_pod_on_its_planned_node(loop, judge, seed):
    case = Case(seed)

    assert disagreements(loop, judge, case, *planned(case)) == {}


def test_the_judge_refuses_a_plan_that_is_wrong(loop, judge):
    case = Case(-(10**6))
    case.pools, case.nodes, case.workload_pods, case.daemon_sets, case.storage = [d.node_pool()], [], [], [], []
    apart = d.required("podAntiAffinity", d.pod_term("x"))
    case.pods = [d.pod(f"wrong-{n}", "100m", metadata={"labels": {"app": "x"}}, affinity=apart) for n in range(2)]
    snapshot, plan = planned(case)
    crowded = replace(plan.launch[0], pods=(*plan.launch[0].pods, *plan.launch[1].pods))

    assert list(disagreements(loop, judge, case, snapshot, replace(plan, launch=(crowded,)))) == ["wrong-1"]


def run_until_quiet(loop):
    """Runs Joiner until it has given up on every pod that is still unbound."""
    last = [None, time.monotonic()]

    def is_quiet():
        for node in loop.kube.nodes():
            if STARTUP in (taints := node["spec"].get("taints", [])):
                lifted = {
                    "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
                    "spec": {"taints": [t for t in taints if t != STARTUP]},
                }
                loop.kube.unless_gone("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", lifted)
        unbound = sorted(
            pod["metadata"]["name"]
            for pod in loop.kube.pods()
            if not (pod["spec"].get("nodeName") or pod["metadata"].get("ownerReferences"))
        )
        claims = loop.box.state().claims
        if (progress := (unbound, len(claims), all(claim.ready_at for claim in claims))) != last[0]:
            last[:] = progress, time.monotonic()
        elif progress[2] and time.monotonic() > last[1] + 2.5:  # longer than the scheduler's back-off and volume poll
            if loop.claims_settled() and loop.lambdas.metric("UnschedulablePods")[-1] == len(unbound):
                return True
            loop.clock.jump(KEEP_SHAPES_SECONDS)
        return not unbound and progress[2]

    loop.settle(is_quiet, tick=["provision"])
    return last[0][0]


def largest_nodes(snapshot, case):
    """The largest node of each kind that a pool without limits or minValues could add."""
    for node_template in (
        each for each in snapshot.node_templates.values() if not (each.pool.limits or each.pool.min_values)
    ):
        allowed = {each.key: each.values for each in node_template.pool.requirements}
        for family in allowed[d.FAMILY]:
            kind = max(
                (k for k in snapshot.catalog.types.values() if k.name.startswith(family + ".")), key=lambda k: k.vcpu
            )
            for zone, capacity_type, rack in itertools.product(
                allowed.get(d.ZONE, d.ZONES), allowed[d.CAPACITY_TYPE], allowed.get(RACK, [None])
            ):
                name = f"{case.id}-{node_template.pool.name}-{family}-{zone}-{capacity_type}-{rack}".lower()
                yield real_node(
                    snapshot,
                    name,
                    node_template.pool.name,
                    {RACK: rack} if rack else {},
                    Offering(kind.name, zone, capacity_type, 0),
                )


def judge_each_binding(loop, judge, case):
    """Returns a list that gets each of Joiner's bindings which the scheduler would refuse, were the node open.

    The judge is asked about a copy of the pod, which tolerates a cordon, just before each binding is sent.
    """
    refused, pods, numbers = [], {pod["metadata"]["name"]: pod for pod in case.pods}, itertools.count()
    lock = threading.Lock()

    def ask_in_turn(call):
        if not call.answered and call.name.endswith("/binding"):
            with lock:
                ask(call)

    def ask(call):
        pod, node = pods[call.sent["metadata"]["name"]], call.sent["target"]["name"]
        name = f"copy-{next(numbers)}-of-{pod['metadata']['name']}"
        cordon = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
        spec = pod["spec"] | {"tolerations": [*pod["spec"].get("tolerations", ()), cordon]}
        copy = pod | {"metadata": pod["metadata"] | {"name": name}, "spec": spec}
        await_judge(loop, judge, SimpleNamespace(id=f"{case.id}-{next(numbers)}"))
        verdict = filter_results(loop, judge, [(copy, "nowhere")])[name]
        loop.kube.call("DELETE", path_of(copy))
        is_unbound = not loop.kube.get(path_of(pod))["spec"].get("nodeName")
        if is_unbound and node not in judge.passed.get(name, ()):
            refused.append((pod["metadata"]["name"], node, verdict))

    loop.lambdas.hooks.append(ask_in_turn)
    return refused


def test_the_judge_refuses_a_binding_that_is_wrong(loop, judge, monkeypatch):
    case = SimpleNamespace(id="wrong-binding", pods=[d.pod("web", "1")])
    loop.start(d.cluster(placement="bind"))
    refused = judge_each_binding(loop, judge, case)
    loop.submit(*case.pods, pending=1)
    loop.box.tick("provision")
    (name,) = loop.boot()
    monkeypatch.setattr(binding._Filters, "accepts", lambda *_: loop.apply(d.pod("pinned", "1", nodeName=name)))

    loop.box.tick("provision")

    assert [(pod, node) for pod, node, _ in refused] == [("web", name)]


@pytest.mark.parametrize(
    ("seed", "placement"),
    [*((seed, "scheduler") for seed in LOOP_SEEDS), *((seed, "bind") for seed in LOOP_SEEDS[::2])],
)
def test_the_unaided_loop_runs_every_feasible_pod_and_then_launches_no_more(loop, judge, seed, placement):
    case = Case(seed)
    judge.passed.clear()
    loop.start(d.cluster(placement=placement), *case.pools)
    refused_bindings = judge_each_binding(loop, judge, case)
    loop.box.kubelets.attach_limit = ATTACH_LIMIT if case.nodes else None
    create(loop, [*case.surroundings, *case.daemon_sets])
    await_controllers(loop)
    create(loop, case.pods)

    left = run_until_quiet(loop)

    assert refused_bindings == []
    launched = len(loop.launched())
    for _ in range(2):
        loop.clock.jump(3600)
        loop.box.tick("provision")
    assert len(loop.launched()) == launched
    told = {event["involvedObject"]["name"] for event in loop.events("FailedScheduling")}
    assert set(left) <= told

    # A pod is feasible if the scheduler would take it once it is given the largest node of every kind.
    if left and (probes := list(largest_nodes(planned(case)[0], case))):
        pending = [pod for pod in case.pods if pod["metadata"]["name"] in left]
        for pod in pending:
            loop.kube.call("DELETE", path_of(pod))
        create(loop, probes)
        names = {node["metadata"]["name"] for node in probes}
        for (
            daemon_set
        ) in case.daemon_sets:  # its status does not say when it has seen the new nodes; a new version does
            loop.kube.patch(path_of(daemon_set), {"spec": {"minReadySeconds": 1}})
        loop.wait(
            lambda: all(
                each["status"]["observedGeneration"] == 2 for each in loop.kube.items("/apis/apps/v1/daemonsets")
            )
        )
        await_controllers(loop)
        await_judge(loop, judge, Case(seed + 10**9))
        judge.passed.clear()
        found = filter_results(loop, judge, [(pod, "nowhere") for pod in pending])
        assert {
            name: nodes for name, nodes in judge.passed.items() if name in found and names.intersection(nodes)
        } == {}
