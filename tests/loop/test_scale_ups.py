"""One plan for a scale-up, beside real controllers that create pods at their default rate."""

import pytest

from joiner.kube.transport import KubeError
from joiner.workflows.nodeclaim import uncreated_pods
from joiner_sandbox.control_plane import DEFAULT_RATE, FAST_RATE
from tests.documents import cluster, deployment, pod, pod_spec

QUOTAS = "/api/v1/namespaces/default/resourcequotas"
POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"


@pytest.fixture
def slow(loop):
    """The loop, where the half second for which Joiner waits for more pods is enough for a running controller."""
    loop.box.plane.use_controller_rate(DEFAULT_RATE)
    yield loop
    loop.kube.call("DELETE", QUOTAS)
    loop.box.plane.use_controller_rate(FAST_RATE)


def job(name, parallelism, completions):
    template = {"spec": pod_spec("250m", restartPolicy="Never")}
    spec = {"parallelism": parallelism, "completions": completions, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def provision_during(loop, *workloads):
    """Runs provision once the first pods are pending. Its look for more pods waits for one, as sleeps take no time."""

    def await_another_pod(_):
        count = len(loop.kube.pods())
        loop.wait(lambda: len(loop.kube.pods()) > count + 1)

    loop.apply(*workloads)
    loop.wait(loop.unschedulable)
    loop.on_call("GET /api/v1/pods?fieldSelector=spec.nodeName%3D&resourceVersion=0", await_another_pod)
    loop.box.tick("provision")
    return [plan["pods"] for plan in loop.lambdas.logs("Planned")]


def add_quota(loop, hard):
    """The sandbox runs no quota controller, so this writes the first status. The API server keeps it up."""
    loop.kube.call("POST", QUOTAS, {"metadata": {"name": "team"}, "spec": {"hard": hard}})
    loop.kube.patch(f"{QUOTAS}/team/status", {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}})


@pytest.mark.parametrize("placement", ["scheduler", "bind"])
def test_a_deployment_gets_all_its_nodes_before_most_of_its_pods_exist(slow, placement):
    slow.start(cluster(placement=placement))

    assert provision_during(slow, deployment("web", 200, "250m")) == [200]

    launched = slow.launched()
    existing = {pod["metadata"]["name"] for pod in slow.kube.pods()}
    assert {event["involvedObject"]["name"] for event in slow.events("Nominated")} <= existing
    slow.settle(lambda: len(slow.running()) == 200, tick=["provision"])
    assert slow.launched() == launched
    assert not slow.lambdas.logs("Pod not bound")


def test_a_job_is_planned_for_the_pods_that_run_at_once(slow):
    slow.start()

    assert provision_during(slow, job("render", parallelism=900, completions=400)) == [400]


def test_no_more_is_planned_than_can_be_created_before_the_nodes_would_stand_empty(slow):
    slow.start()

    (planned,) = provision_during(slow, deployment("web", 50_000, "10m", "10Mi"))

    assert uncreated_pods.MAX_PODS < planned < uncreated_pods.MAX_PODS + 500


@pytest.mark.parametrize("hard", [{"pods": "300"}, {"requests.cpu": "75"}, {"limits.memory": "300Gi", "pods": "900"}])
def test_nothing_is_bought_for_the_pods_that_a_quota_is_going_to_refuse(slow, hard):
    slow.start()
    add_quota(slow, hard)
    web = deployment("web", 1000, "250m")
    web["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] = {"memory": "1Gi"}

    (planned,) = provision_during(slow, web)

    assert 250 <= planned <= 300  # the quota is read after the pods, so those created in between are left out


@pytest.mark.parametrize("workload", [deployment("web", 500, "250m"), job("web", 500, 500)], ids=["Deployment", "Job"])
def test_nothing_is_bought_for_the_pods_that_admission_is_refusing(loop, workload):
    """The quota lets three pods in. The policy, which Joiner cannot read, refuses the rest once the quota has gone."""
    loop.start()
    add_quota(loop, {"pods": "3"})
    loop.submit(workload, pending=3)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]}
    binding = {"policyName": "closed", "validationActions": ["Deny"]}
    loop.kube.call("POST", f"{POLICIES}ies", {"metadata": {"name": "closed"}, "spec": policy})
    loop.kube.call("POST", f"{POLICIES}ybindings", {"metadata": {"name": "closed"}, "spec": binding})
    try:
        loop.wait(lambda: "closed" in dry_run_refusal(loop))
        loop.kube.call("DELETE", QUOTAS)

        loop.box.tick("provision")
    finally:
        for collection in (f"{POLICIES}ybindings", f"{POLICIES}ies", QUOTAS):
            loop.kube.call("DELETE", collection)
        loop.wait(lambda: not dry_run_refusal(loop))

    assert [plan["pods"] for plan in loop.lambdas.logs("Planned")] == [3]


def dry_run_refusal(loop):
    try:
        loop.kube.call("POST", "/api/v1/namespaces/default/pods?dryRun=All", pod("probe"))
    except KubeError as error:
        return str(error)
    return ""


def test_pods_get_their_nodes_when_their_owner_cannot_be_read(loop):
    loop.start()
    loop.submit(deployment("web", 3), pending=3)
    loop.time_out("GET /apis/apps/v1/namespaces/default/replicasets/")

    loop.box.tick("provision")

    assert [plan["pods"] for plan in loop.lambdas.logs("Planned")] == [3]
    assert loop.lambdas.logs("Planning only for the pods that exist")
