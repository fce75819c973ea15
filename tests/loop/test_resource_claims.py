"""The life of a node that is bought for a resource claim, under the real scheduler."""

import contextlib

import pytest
import yaml

from joiner.kube.api import KubeApi
from joiner.workflows.setup import rbac_yaml
from joiner_sandbox.control_plane import SERVES_DRA
from tests import batch as b
from tests import documents as d
from tests.batch import devices, memory_at_least

pytestmark = pytest.mark.skipif(not SERVES_DRA, reason="resource.k8s.io/v1 came with Kubernetes 1.34")

LIST_CLAIMS = {"verb": "list", "group": "resource.k8s.io", "resource": "resourceclaims"}

SIZE = "karpenter.k8s.aws/instance-size"


def submit(loop, request, replicas=1, pool=None):
    loop.start(pool or b.pool(), types=b.TYPES)
    workload = d.deployment("app", replicas, "2", **b.from_template("app"))
    loop.submit(b.device_class(b.NVIDIA), b.claim_template("app", request), workload, pending=replicas)
    return loop.unschedulable()[0]["metadata"]["name"]


def test_a_node_is_ready_once_its_slices_are_published(loop, command):
    name = submit(loop, devices(memory_at_least("40Gi")))
    loop.box.tick("provision")
    (machine,) = loop.box.kubelets.boot(devices=False)
    loop.minute()
    loop.minute()

    assert (loop.types(), loop.box.state().claims[0].phase) == (["g6e.xlarge"], "joining")
    assert "the DRA driver gpu.nvidia.com has published no ResourceSlice yet" in command("explain", name).output

    loop.box.kubelets.advertise_devices(machine)
    loop.settle(lambda: loop.running() and loop.claims_settled(), tick=["provision"])

    assert len(loop.launched()) == 1
    assert "with the devices of gpu.nvidia.com that they claim" in command("history", name, "-o", "json").output


def test_without_a_driver_the_node_is_removed_and_not_bought_again_at_once(loop, command):
    name = submit(loop, devices())
    loop.box.tick("provision")
    loop.box.kubelets.boot(devices=False)
    loop.minute()

    loop.clock.jump(900)
    loop.minutes_until(lambda: not loop.alive(), most=3)

    assert len(loop.launched()) == 1
    assert "the DRA driver gpu.nvidia.com has published no ResourceSlice" in command("explain", name).output


def test_a_type_that_publishes_less_than_predicted_is_remembered_after_its_node_has_gone(loop):
    def with_less_memory(published):
        for device in published["spec"]["devices"]:
            device["capacity"]["memory"]["value"] = "19Gi"
        return published

    submit(loop, devices(memory_at_least("20Gi")), pool=b.pool("g5", "g6e"))
    loop.box.kubelets.dra_driver = with_less_memory
    loop.box.tick("provision")
    loop.boot()
    loop.kube.scale("app", 0)
    loop.apply(b.claim_template("other", devices(memory_at_least("1Ti"))), d.pod("other", **b.from_template("other")))
    loop.minutes_until(lambda: not loop.alive(), most=5)

    loop.rescale(app=1)
    loop.box.tick("provision")

    assert [each.description["InstanceType"] for each in loop.launched()] == ["g5.xlarge", "g6e.xlarge"]


def test_a_node_for_a_later_alternative_that_goes_unused_is_not_bought_again_at_once(loop):
    submit(loop, [devices(count=9), devices()], pool=b.pool("g5"))
    loop.box.tick("provision")
    (name,) = loop.boot()
    taints = [*loop.node(name)["spec"]["taints"], {"key": "unexpected", "effect": "NoSchedule"}]
    loop.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})

    loop.minutes_until(lambda: not loop.alive(), most=5)
    loop.minute()

    assert (len(loop.launched()), len(loop.lambdas.logs("Launch served no pod"))) == (1, 1)


def test_a_node_whose_gpu_another_pod_takes_is_no_failed_launch(loop):
    submit(loop, devices(memory_at_least("20Gi")))
    loop.box.tick("provision")
    first = d.pod("first", **b.from_template("any"))
    loop.kube.scale("app", 0)
    loop.wait(lambda: not loop.kube.pods())
    loop.submit(b.claim_template("any"), first, pending=1)
    loop.settle(loop.running, tick=["provision"])

    loop.rescale(app=1)
    loop.minutes_until(lambda: len(loop.running()) == 2, most=3)

    assert loop.lambdas.logs("Node did not suit its pods") == []


def test_pods_with_claims_are_consolidated_onto_a_node_that_meets_them(loop):
    pinned = d.consolidating(requirements=[d.needs(d.FAMILY, "Exists"), d.needs(SIZE, "In", "12xlarge")])
    submit(loop, devices(memory_at_least("20Gi")), replicas=3, pool=pinned)
    loop.minutes_until(lambda: len(loop.running()) == 3, most=2)
    loop.rescale(app=1)
    loop.redeploy(b.pool(make=d.consolidating))

    loop.minutes_until(lambda: loop.types() == ["g5.xlarge"] and loop.running() and loop.is_at_rest(), most=6)

    assert (loop.reasons(), len(loop.launched()), len(loop.evicted())) == (["Underutilized"], 2, 1)


def test_pods_that_share_a_claim_drift_together(loop):
    loop.start(b.pool(), types=b.TYPES)
    loop.run_fleet(b.device_class(b.NVIDIA), b.claim("one"), d.deployment("app", 2, "2", **b.sharing("one")), pods=2)
    (old,) = loop.alive()
    loop.redeploy(b.pool(), d.node_class(tags={"new": "yes"}))

    loop.minutes_until(lambda: old.ended_at and len(loop.running()) == 2 and loop.is_at_rest(), most=5)

    assert (loop.reasons(), loop.types(), len(loop.launched())) == (["Drifted"], ["g4dn.2xlarge"], 2)


@contextlib.contextmanager
def without_batch_role(loop):
    binding = next(each for each in reversed(list(yaml.safe_load_all(rbac_yaml()))) if "batch" in str(each["metadata"]))
    review = {"spec": {"groups": ["joiner"], "resourceAttributes": LIST_CLAIMS}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    kube = KubeApi(loop.kube.transport)
    kube.delete_rbac(binding)
    try:
        loop.wait(lambda: not loop.kube.call("POST", path, review)["status"]["allowed"])
        yield
    finally:
        kube.apply_rbac(binding)
        loop.wait(lambda: loop.kube.call("POST", path, review)["status"]["allowed"])


def test_a_cluster_that_uses_none_of_this_needs_no_right_and_is_asked_for_no_such_object(loop):
    loop.start()

    with without_batch_role(loop), loop.recording() as calls:
        loop.run_fleet(d.deployment("web", 1), pods=1)
        loop.box.tick("consolidate")

    optional = {call for call in calls if "resource.k8s.io" in call or "x-k8s.io" in call or "scheduling." in call}
    assert (optional, loop.lambdas.logs("ProvisioningRequests not read")) == ({"GET /apis/autoscaling.x-k8s.io"}, [])


def test_doctor_asks_for_the_batch_role_only_where_it_is_used(loop, command):
    loop.start()
    role = next(each for each in yaml.safe_load_all(rbac_yaml()) if each["metadata"]["name"] == "joiner-batch")
    kube = KubeApi(loop.kube.transport)
    kube.delete_rbac(role)
    try:
        unused = command("doctor", "-o", "json").stdout
        loop.apply(b.device_class(b.NVIDIA))
        used = command("doctor", "-o", "json").stdout
    finally:
        kube.apply_rbac(role)

    assert ("joiner-batch is missing" in unused, "joiner-batch is missing" in used) == (False, True)


def test_without_the_right_only_the_pods_with_claims_wait_and_are_told_why(loop, command):
    name = submit(loop, devices())
    b.define(loop, b.request("any"))
    loop.submit(d.deployment("web", 1), pending=2)

    with without_batch_role(loop):
        loop.box.tick("provision")

    assert (loop.types(), len(loop.lambdas.logs("ProvisioningRequests not read"))) == (["c7i.large"], 1)
    assert "listing the objects in resource.k8s.io is forbidden" in command("explain", name).output
