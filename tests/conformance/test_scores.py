"""The model of kube-scheduler's scores against the real scheduler, which must pick one of the model's best nodes."""

import os
import random

import pytest
from msgspec.structs import replace

from joiner.kube.api import KubeApi
from joiner.model.config.cluster import Scoring
from joiner.model.state_nodes import state_nodes_of
from joiner.planning.scheduling.kube_scheduler import KubeScheduler
from joiner_sandbox.control_plane import VERSION
from tests import documents as d

RUNS, FIRST = int(os.environ.get("CONFORMANCE_RUNS", "30")), int(os.environ.get("CONFORMANCE_SEED", "0"))
CASES = max(1, RUNS // 150)  # for each strategy
GPU, RACK = "nvidia.com/gpu", "example.com/rack"
STRATEGIES = {
    "LeastAllocated": Scoring(),
    "MostAllocated": Scoring(most_allocated=True),
    "weighted MostAllocated": Scoring(True, (("cpu", 5), ("memory", 1), (GPU, 20))),
    "weighted LeastAllocated": Scoring(False, (("memory", 3), ("ephemeral-storage", 1))),
}
APPS = [f"app-{number}" for number in range(7)]
SOFT_TAINTS = [{"key": key, "effect": "PreferNoSchedule"} for key in ("example.com/old", "example.com/slow")]


@pytest.fixture(scope="module", params=STRATEGIES)
def scoring(request, shared_sandbox):
    shared_sandbox.plane.use_scoring(STRATEGIES[request.param])
    yield STRATEGIES[request.param]
    shared_sandbox.plane.use_scoring(Scoring())


def drawn_node(draw, name):
    cpu = draw.choice([4, 8, 16])
    resources = {"cpu": f"{cpu * 1000 - 90}m", "memory": f"{cpu * draw.choice([1900, 3800, 7700])}Mi", "pods": "58"}
    resources |= {"ephemeral-storage": draw.choice(["20Gi", "50Gi"]), GPU: draw.choice(["0", "4", "8"])}
    labels = {d.ZONE: draw.choice(d.ZONES)} | ({RACK: draw.choice("ab")} if draw.random() < 0.8 else {})
    status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    taints = [taint for taint in SOFT_TAINTS if draw.random() < 0.15]
    return d.node(name, pool=None, labels=labels, spec={"taints": taints}, status=status)


def drawn_preferences(draw, app):
    def key():
        return draw.choice([d.HOSTNAME, d.ZONE, RACK])

    def preferred(field, terms):
        weighted = [{"weight": draw.randint(1, 100), field: term} for term in terms]
        return {"preferredDuringSchedulingIgnoredDuringExecution": weighted}

    affinity, spreads = {"nodeAffinity": {}, "podAffinity": {}, "podAntiAffinity": {}}, []
    if draw.random() < 0.3:
        wanted = [(d.ZONE, draw.choice(d.ZONES)), (RACK, draw.choice("ab"))]
        terms = [{"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]} for label, value in wanted]
        affinity["nodeAffinity"] |= preferred("preference", terms)
    if draw.random() < 0.2:
        affinity["nodeAffinity"] |= d.affinity_for([{"key": RACK, "operator": "Exists"}])["nodeAffinity"]
    for kind in ("podAffinity", "podAntiAffinity"):
        if draw.random() < 0.2:
            affinity[kind] |= preferred("podAffinityTerm", [d.pod_term(draw.choice(APPS), key()) for _ in range(2)])
        if draw.random() < 0.1:
            affinity[kind] |= d.required(kind, d.pod_term(app, d.ZONE if kind == "podAffinity" else d.HOSTNAME))[kind]
    if draw.random() < 0.35:
        for label in draw.sample([d.HOSTNAME, d.ZONE, RACK], draw.randint(1, 2)):
            when = draw.choice(["ScheduleAnyway", "ScheduleAnyway", "ScheduleAnyway", "DoNotSchedule"])
            policy = draw.choice(["Honor", "Ignore"])
            spreads.append(d.spread(app, label, draw.randint(1, 3), whenUnsatisfiable=when, nodeAffinityPolicy=policy))
    tolerations = [{"key": taint["key"], "operator": "Exists"} for taint in SOFT_TAINTS if draw.random() < 0.5]
    return {"affinity": affinity, "topologySpreadConstraints": spreads, "tolerations": tolerations}


def drawn_deployment(draw, app):
    """A Deployment whose pods wait behind a scheduling gate."""
    spec = drawn_preferences(draw, app) | {"schedulingGates": [{"name": "example.com/turn"}]}
    deployment = d.deployment(app, draw.randint(3, 6), **spec)
    requests = {"cpu": f"{draw.randint(100, 2000)}m", "memory": f"{draw.randint(100, 5000)}Mi"}
    requests |= {"ephemeral-storage": f"{draw.randint(1, 4)}Gi"}
    deployment["spec"]["template"]["spec"]["containers"][0]["resources"] = {
        "requests": {resource: amount for resource, amount in requests.items() if draw.random() < 0.85},
        "limits": {GPU: "1"} if draw.random() < 0.25 else {},
    }
    return deployment


def bound_node(loop, name):
    def result():
        pod = loop.kube.get(f"/api/v1/namespaces/default/pods/{name}")
        is_refused = any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ()))
        return pod["spec"].get("nodeName") or (is_refused and "no node")

    return loop.wait(result)


def create_nodes(loop, nodes, seed):
    """Returns once the scheduler has seen the nodes. Its cache takes writes in order, so the last write will do."""
    for node in nodes:
        loop.kube.create(node)
        # Admission taints it not-ready, and the controller is slow to lift that.
        loop.kube.patch(f"/api/v1/nodes/{node['metadata']['name']}", {"spec": node["spec"]})
    label = {"example.com/last": str(seed)}
    loop.kube.patch(f"/api/v1/nodes/{nodes[0]['metadata']['name']}", {"metadata": {"labels": label}})
    loop.kube.create(d.pod("probe", nodeSelector=label))
    loop.wait(lambda: bound_node(loop, "probe") != "no node")


@pytest.mark.parametrize("case", range(FIRST, FIRST + CASES))
def test_the_scheduler_binds_each_pod_to_a_node_that_the_model_scores_highest(loop, scoring, case):
    seed = case * len(STRATEGIES) + list(STRATEGIES.values()).index(scoring)
    draw, api = random.Random(seed), KubeApi(loop.kube.transport)
    deployments = [drawn_deployment(draw, app) for app in APPS]
    loop.apply(*deployments)
    loop.wait(lambda: len(api.pods()) == sum(each["spec"]["replicas"] for each in deployments))
    queue = sorted(api.pods(), key=lambda pod: pod.owner_name)
    draw.shuffle(queue)
    create_nodes(loop, [drawn_node(draw, f"node-{seed}-{number}") for number in range(draw.randint(6, 10))], seed)
    empty = d.snapshot_of(d.node_pool())
    cluster = replace(empty.cluster, version=VERSION, scoring=scoring)
    snapshot = replace(empty, cluster=cluster, nodes=tuple(api.nodes()), pods=tuple(api.pods()))

    clear_choices = 0
    for pod in queue:
        if best := KubeScheduler(snapshot, state_nodes_of(snapshot), [pod]).best_nodes(pod):
            loop.kube.patch(f"/api/v1/namespaces/default/pods/{pod.name}", {"spec": {"schedulingGates": None}})
            node = bound_node(loop, pod.name)
            assert node in best, pod
            pods = (replace(each, node=node) if each.name == pod.name else each for each in snapshot.pods)
            snapshot = replace(snapshot, pods=tuple(pods))
            clear_choices += len(best) == 1

    assert clear_choices > len(queue) / 3  # a model in which every node ties would pass otherwise
