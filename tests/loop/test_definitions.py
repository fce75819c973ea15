"""The generated CRDs on a real API server, and the live objects beyond pools and node classes."""

import json
import subprocess

import pytest
import yaml

from joiner.kube import karpenter as kinds
from joiner.workflows import setup
from tests import documents as d
from tests import karpenter
from tests.adapters.test_user_data import KUBELET

LIVE = d.cluster(livePools={"enabled": True})
ALL_KINDS = (kinds.NODE_POOLS, kinds.NODE_CLASSES, kinds.NODE_OVERLAYS, kinds.CAPACITY_BUFFERS)


@pytest.fixture
def kubectl(loop, tmp_path):
    loop.start(LIVE, d.node_pool())
    karpenter.await_definitions(loop, *ALL_KINDS)
    plane = loop.box.plane

    def run(*arguments, documents=()):
        command = [plane.binaries / "kubectl", "--kubeconfig", plane.kubeconfig, f"--cache-dir={tmp_path}", *arguments]
        return subprocess.run(command, input=d.as_yaml(*documents), text=True, capture_output=True, check=False)

    return run


def overlay(**spec):
    return {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": "cheap"}, "spec": spec}


def buffer(workload, **spec):
    header = {"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer"}
    reference = {"apiGroup": "apps", "kind": "Deployment", "name": workload}
    return header | {"metadata": {"name": workload, "namespace": "default"}, "spec": spec | {"scalableRef": reference}}


def ready(loop, kind, document):
    return loop.kube.get(kind.path_of(document))["status"]["conditions"][-1]


def test_a_dry_run_takes_what_validate_takes_and_refuses_wrong_fields_and_explain_describes_them(loop, kubectl):
    examples = [*d.EXAMPLES.glob("*.yaml"), d.EXAMPLES.parents[1] / "clusters/example/pools.yaml"]
    written = [each for path in examples for each in yaml.safe_load_all(path.read_text())]
    valid = [each for each in written if each["kind"] in ("NodePool", "EC2NodeClass", "NodeOverlay")]
    valid += [d.node_pool(limits={"cpu": 0.5, "memory": "1Ti"}), buffer("web", percentage=10)]
    valid += [d.node_class(kubelet=KUBELET | {"logging": {"flushFrequency": "5s"}, "memoryThrottlingFactor": 1})]
    invalid = {
        'unknown field "spec.wieght"': d.node_pool("a", wieght=1),
        "spec.weight": d.node_pool("b", weight=101),
        "consolidationPolicy": d.node_pool("c", disruption={"consolidationPolicy": "Always"}),
        "expireAfter": d.node_pool("d", template={"expireAfter": "a week"}),
        "spec.subnetSelectorTerms": d.node_class("e", subnetSelectorTerms=None),
        "registryPullQPS": d.node_class("f", kubelet={"registryPullQPS": "ten"}),
        "priceAdjustment": overlay(requirements=[], priceAdjustment="cheaper"),
    }

    accepted = kubectl("apply", "--dry-run=server", "-f", "-", documents=valid)
    refused = kubectl("apply", "--dry-run=server", "-f", "-", documents=list(invalid.values()))

    assert (accepted.returncode, accepted.stderr, refused.stdout) == (0, "", "")
    assert [cause for cause in invalid if cause not in refused.stderr] == []
    loop.wait(lambda: "Pools of a higher weight" in kubectl("explain", "nodepool.spec.weight").stdout)


def test_a_deploy_updates_the_generated_definitions_and_leaves_others_alone(loop, kubectl):
    generated, foreign = (f"{kinds.DEFINITIONS}/{kind.plural}.{kind.group}" for kind in ALL_KINDS[:2])
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for path in (generated, foreign):
        (version,) = loop.kube.get(path)["spec"]["versions"]
        loop.kube.patch(path, {"spec": {"versions": [version | {"schema": anything}]}})
    loop.kube.patch(foreign, {"metadata": {"labels": None}})

    setup.install(loop.runtime_of("setup"), applies_rbac=True, adds_definitions=True, rules={})

    assert [loop.kube.get(path)["spec"]["versions"][0]["schema"] == anything for path in (generated, foreign)] == [
        False,
        True,
    ]


def test_a_live_overlay_steers_launches_and_its_last_valid_version_outlasts_a_bad_edit(loop, kubectl):
    cheap = overlay(requirements=[d.needs(d.FAMILY, "In", "r7i")], priceAdjustment="-90%")
    loop.apply(cheap)
    loop.minute()
    assert ready(loop, kinds.NODE_OVERLAYS, cheap)["status"] == "True"

    loop.kube.patch(kinds.NODE_OVERLAYS.path_of(cheap), {"spec": {"price": "1"}})
    loop.run_fleet(d.deployment("web", 1), pods=1)
    loop.minute()

    assert loop.types() == ["r7i.large"]
    assert "price and priceAdjustment" in ready(loop, kinds.NODE_OVERLAYS, cheap)["message"]


def test_a_live_buffer_keeps_room_until_it_is_deleted(loop, kubectl):
    spare, orphan = buffer("web", replicas=1), buffer("gone", replicas=1)
    loop.apply(d.deployment("web", 0, "3"), spare, orphan)

    loop.minutes_until(lambda: loop.types() == ["c7i.xlarge"] and loop.claims_settled())
    assert [ready(loop, kinds.CAPACITY_BUFFERS, each)["reason"] for each in (spare, orphan)] == ["Ready", "NotFound"]

    loop.kube.call("DELETE", kinds.CAPACITY_BUFFERS.path_of(spare))
    loop.minutes_until(lambda: not loop.alive())


def test_a_refused_pool_shows_in_status_and_in_its_pods_reasons(loop, kubectl, command):
    twice = [{"key": "gpu", "effect": "NoSchedule"}] * 2
    loop.apply(d.node_pool("gpu", template={"taints": twice}))
    loop.submit(d.pod("train", nodeSelector={"karpenter.sh/nodepool": "gpu"}), pending=1)

    loop.minute()

    (refusal,) = json.loads(command("status", "-o", "json").stdout)["refused"]
    assert (refusal["kind"], refusal["name"], refusal["usesLastValid"]) == ("NodePool", "gpu", False)
    cause = "NodePool gpu is refused: spec.template.spec.taints[1]"
    assert cause in " ".join(command("status").stdout.split())
    assert cause in " ".join(command("explain", "default/train").stdout.split())
