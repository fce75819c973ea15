"""A single replica stays until its replacement is Ready on another node."""

import pytest

from joiner.kube.transport import KubeError
from joiner.workflows import setup
from tests.documents import cluster, example, node_class, node_pool, pod_budget
from tests.invariants import Invariants

DEPLOYMENT = "/apis/apps/v1/namespaces/default/deployments/checkout"
SETTINGS, CHECKOUT = example("surge")
DRIFTED = (node_pool(), node_class(tags={"new": "yes"}))


def start(loop, *others):
    loop.start(SETTINGS)
    loop.run_fleet(CHECKOUT, *others, pods=1)
    return loop.running()[0]


def until_detached(loop):
    loop.box.pods.becomes_ready = lambda _: False
    loop.redeploy(SETTINGS, *DRIFTED)
    loop.minutes_until(lambda: len(loop.running()) == 2)


def identity(pod):
    metadata = pod["metadata"]
    owners = [(each["kind"], each["uid"], each.get("controller")) for each in metadata["ownerReferences"]]
    return metadata["uid"], metadata["labels"], metadata["annotations"], owners


def is_only(loop, pod):
    return [identity(each) for each in loop.kube.pods()] == [identity(pod)]


def test_the_new_pod_is_ready_before_the_old_goes_and_the_deployment_is_never_written(loop, command):
    old = start(loop, pod_budget("checkout", minAvailable=1))
    invariants, generation = Invariants(loop), loop.kube.get(DEPLOYMENT)["metadata"]["generation"]
    until_detached(loop)
    loop.minute()
    (detached,) = loop.ready("checkout")
    assert (detached["metadata"]["uid"], loop.evicted()) == (old["metadata"]["uid"], [])
    assert [each["kind"] for each in detached["metadata"]["ownerReferences"]] == ["Deployment"]
    assert "stays until its successor is Ready" in command("explain", old["spec"]["nodeName"]).stdout

    (new,) = [pod["metadata"]["name"] for pod in loop.running() if pod != detached]
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    loop.kube.patch(f"/api/v1/namespaces/default/pods/{new}/status", ready)
    loop.minutes_until(lambda: len(loop.alive()) == 1)

    invariants.check()
    assert ([pod["metadata"]["name"] for pod in loop.kube.pods()], len(loop.launched())) == ([new], 2)
    assert loop.kube.get(DEPLOYMENT)["metadata"]["generation"] == generation


@pytest.mark.parametrize("end", ["timeout", "pause", "lost table", "destroy"])
def test_a_surge_that_is_not_finished_leaves_the_old_pod_as_it_was(loop, command, end):
    old = start(loop)
    until_detached(loop)

    if end == "timeout":
        loop.clock.jump(600)
    elif end == "pause":
        command("pause")
    elif end == "lost table":
        loop.box.table.write(delete=loop.box.state().disruptions)
        loop.redeploy(SETTINGS, node_pool())
    else:
        setup.remove(loop.runtime_of("setup"))
    if end != "destroy":
        loop.box.tick("consolidate")

    loop.wait(lambda: is_only(loop, old))
    assert (loop.evicted(), old["spec"]["nodeName"] in loop.tainted()) == ([], False)


def test_a_deleted_node_waits_for_the_successor_only_until_the_timeout(loop):
    old = start(loop)
    loop.box.pods.becomes_ready = lambda _: False
    loop.kube.call("DELETE", f"/api/v1/nodes/{old['spec']['nodeName']}")
    loop.minutes_until(lambda: len(loop.running()) == 2)
    loop.minute()
    assert loop.evicted() == []

    loop.clock.jump(600)
    loop.minutes_until(lambda: len(loop.alive()) == 1)

    assert loop.evicted() == [f"default/{old['metadata']['name']}"]


def test_the_right_to_patch_pods_exists_only_in_the_listed_namespaces_and_no_pod_goes_for_want_of_it(loop, command):
    old = start(loop, pod_budget("checkout", minAvailable=1))
    transport = loop.runtime_of("consolidate").transport

    def status_of_patch(namespace):
        with pytest.raises(KubeError) as refusal:
            transport.request("PATCH", f"/api/v1/namespaces/{namespace}/pods/absent", {})
        return refusal.value.status

    assert (status_of_patch("default"), status_of_patch("kube-system")) == (404, 403)

    loop.redeploy(cluster(surge={"namespaces": ["absent"]}), *DRIFTED)
    loop.wait(lambda: status_of_patch("default") == 403)
    loop.minute()
    assert "(PodDisruptionBudget)" in command("explain", old["spec"]["nodeName"]).stdout
    assert "the Role joiner in absent is missing" in command("doctor").stdout

    loop.redeploy(SETTINGS, *DRIFTED)
    loop.kube.call("DELETE", "/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles/joiner")
    loop.minutes_until(lambda: loop.lambdas.logs("Removal called off"))
    assert (is_only(loop, old), loop.evicted()) == (True, [])
