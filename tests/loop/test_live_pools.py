"""NodePools and EC2NodeClasses that are applied to the cluster."""

import subprocess

from joiner.kube import karpenter as kinds
from joiner.model import events
from joiner.workflows import setup
from tests import karpenter
from tests.documents import FAMILY, as_yaml, cluster, deployment, needs, node_class, node_pool

LIVE = cluster(livePools={"enabled": True, "nodeRoles": ["Allowed"]})
SYSTEM = node_pool("system", node_class="system", template={"taints": [{"key": "system", "effect": "NoSchedule"}]})


def start(loop, *applied):
    karpenter.install_definitions(loop)
    loop.start(LIVE, SYSTEM, node_class("system"))
    kubectl_apply(loop, *(applied or [node_class(), node_pool()]))


def kubectl_apply(loop, *documents):
    plane = loop.box.plane
    command = [plane.binaries / "kubectl", "--kubeconfig", plane.kubeconfig, "--cache-dir=", "apply", "-f", "-"]
    subprocess.run(
        [*command, "--validate=false"], input=as_yaml(*documents), text=True, check=True, capture_output=True
    )


def status(loop, kind=kinds.NODE_POOLS, name="default"):
    found = loop.kube.get(f"{kind.path}/{name}")["status"]
    return found | {each["type"]: each for each in found["conditions"]}


def labels_of_nodes(loop, key):
    return [each["metadata"]["labels"].get(key) for each in loop.kube.nodes()]


def test_kubectl_apply_of_a_changed_pool_rolls_its_nodes_and_the_status_follows(loop):
    start(loop, node_class(userData="#!/bin/bash\necho s3cret"), node_pool(labels={"release": "one"}))
    loop.run_fleet(deployment("web", 2), pods=2)
    loop.minute()
    before = status(loop)
    with loop.recording() as calls:
        loop.minute()

    kubectl_apply(loop, node_pool(labels={"release": "two"}))
    loop.minutes_until(lambda: labels_of_nodes(loop, "release") == ["two"] and len(loop.running()) == 2)

    assert (before["Ready"]["status"], before["nodes"], before["resources"]["cpu"]) == ("True", 1, "2")
    assert [call for call in calls if call.startswith("PATCH")] == []
    assert status(loop)["Ready"] == before["Ready"] | {"observedGeneration": 2}
    assert len(status(loop, kinds.NODE_CLASSES)["subnets"]) == 3
    assert [line["reason"] for line in loop.lambdas.logs("Removal planned")] == ["Drifted"]
    assert all(b"s3cret" in each.user_data for each in loop.launched())
    assert "s3cret" not in str(loop.lambdas.output)


def test_an_invalid_edit_keeps_the_last_good_version_even_after_a_cold_start(loop, command):
    start(loop, node_class(), node_pool(labels={"release": "one"}))
    loop.run_fleet(deployment("web", 1, "1"), pods=1)
    kubectl_apply(loop, node_pool(labels={"release": "two"}, limmits={"cpu": 1}), node_class(role="Administrator"))
    loop.box.deploy(loop.box.config)

    loop.rescale(web=2)
    loop.minutes_until(lambda: len(loop.running()) == 2)

    assert (labels_of_nodes(loop, "release"), loop.evicted()) == (["one", "one"], [])
    ready = status(loop)["Ready"]
    assert (ready["status"], ready["reason"], ready["observedGeneration"]) == ("False", "ValidationFailed", 2)
    assert (
        ready["message"] == "The last good version is still in use. spec.limmits: unknown field; did you mean limits?"
    )
    assert "livePools.nodeRoles" in status(loop, kinds.NODE_CLASSES)["Ready"]["message"]
    assert "NodePool default: spec.limmits" in command("doctor").stdout

    kubectl_apply(loop, node_pool(requirements=[needs(FAMILY, "In", "m7ii")]))
    loop.minute()
    accepted = status(loop)["ValidationSucceeded"]  # with a warning, as by joiner validate
    assert (accepted["status"], "requirements[1]: no instance type" in accepted["message"]) == ("True", True)
    assert (loop.evicted(), loop.tainted()) == ([], [])

    kubectl_apply(loop, node_pool(labels={"release": "one"}), node_class())
    loop.minute()
    assert status(loop)["Ready"]["status"] == status(loop, kinds.NODE_CLASSES)["Ready"]["status"] == "True"


def test_a_pool_from_files_needs_no_live_one_and_wins_over_one(loop):
    shapeless = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": "odd"},
        "spec": {"template": [1]},
    }
    start(loop, node_pool("system", labels={"from": "cluster"}), node_pool(node_class="missing"), shapeless)

    loop.run_fleet(deployment("argocd", 1, tolerations=[{"key": "system"}]), pods=1)
    loop.minute()

    assert labels_of_nodes(loop, "from") == [None]
    reasons = {name: status(loop, name=name)["Ready"]["reason"] for name in ("system", "default", "odd")}
    assert reasons == {"system": "DefinedInFiles", "default": "NodeClassNotFound", "odd": "ValidationFailed"}


def test_nodes_go_with_their_pool_but_not_with_its_definition_or_an_invalid_first_version(loop):
    loop.start(node_pool())
    loop.run_fleet(deployment("web", 1), pods=1)
    karpenter.install_definitions(loop)
    loop.redeploy(LIVE, SYSTEM, node_class("system"))
    kubectl_apply(loop, node_class(), node_pool(weight="heavy"))
    loop.minute()
    kubectl_apply(loop, node_pool())
    loop.minute()

    karpenter.delete_definitions(loop)
    loop.minute()
    setup.install(loop.runtime_of("setup"), applies_rbac=True, adds_definitions=True, rules={})
    karpenter.await_definitions(loop, kinds.NODE_POOLS, kinds.NODE_CLASSES)
    loop.minute()
    assert loop.lambdas.logs("Removal planned") == []

    kubectl_apply(loop, node_class(), node_pool())
    loop.minute()
    loop.kube.call("DELETE", f"{kinds.NODE_POOLS.path}/default")
    loop.minute()
    assert [line["reason"] for line in loop.lambdas.logs("Removal planned")] == ["PoolRemoved"]


def test_consolidate_is_woken_as_a_live_pools_window_opens(loop):
    closed = {"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}
    start(loop, node_class(), node_pool(disruption={"budgets": [closed]}))
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.clock.jump((16 * 3600 - loop.clock.now()) % 86400)
    loop.empty("web")
    loop.box.tick("consolidate")
    loop.box.bus.take()
    loop.clock.jump((17 * 3600 - 40 - loop.clock.now()) % 86400)

    loop.box.tick("consolidate")

    assert loop.lambdas.logs("Removal planned") == []
    ((function, event),) = loop.box.bus.take()
    assert (function, event["detail-type"]) == ("consolidate", events.BUDGET_WINDOW)
    loop.lambdas.invoke(function, event)
    assert [line["reason"] for line in loop.lambdas.logs("Removal planned")] == ["Empty"]
