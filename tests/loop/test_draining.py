"""How a node with pods on it leaves."""

import pytest
from msgspec.structs import replace

from joiner.kube.api import KubeApi
from joiner.model import events
from joiner_sandbox.kube_client import path_of
from tests.documents import daemon_set, deployment, pod, pod_budget
from tests.invariants import PROTECTION, Invariants

EXCLUDED = "node.kubernetes.io/exclude-from-external-load-balancers"


@pytest.fixture
def busy(loop):
    loop.start()
    loop.run_fleet(deployment("web", 2), pods=2)
    (loop.old,) = loop.launched()
    return loop


def delete_node(loop):
    loop.kube.call("DELETE", f"/api/v1/nodes/{loop.old.hostname}")


def test_a_deleted_node_is_replaced_and_then_drained_in_order(busy, command):
    name = busy.old.hostname
    busy.apply(daemon_set("logs", "10m"), deployment("dns", 1, "10m", priorityClassName="system-cluster-critical"))
    spec = {"attacher": "ebs.csi.aws.com", "nodeName": name, "source": {"persistentVolumeName": "data"}}
    attachment = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "VolumeAttachment",
        "metadata": {"name": "a"},
        "spec": spec,
    }
    busy.apply(attachment)
    busy.wait(lambda: len(busy.running()) == 4)
    invariants, at_first_eviction = Invariants(busy), []
    busy.on_call("POST /api/v1/namespaces/default/pods/", lambda _: at_first_eviction.append(busy.node(name)))
    busy.watch()

    delete_node(busy)
    busy.wait(lambda: any(each["detail-type"] == events.NODES_DELETED for each in busy.box.bus.archive))
    busy.lambdas.kill_all()
    busy.box.deliver()
    assert (len(busy.launched()), busy.evicted()) == (2, [])
    assert EXCLUDED not in busy.node(name)["metadata"]["labels"]
    busy.minutes_until(lambda: len(busy.evicted()) == 4)
    busy.minute()

    assert [key.split("/")[1].split("-")[0] for key in busy.evicted()] == ["web", "web", "logs", "dns"]
    assert EXCLUDED in at_first_eviction[0]["metadata"]["labels"]
    assert busy.old.ended_at is None
    assert "volume data is still attached" in command("explain", name).stdout
    busy.kube.call("DELETE", path_of(attachment))
    busy.minute()
    assert (
        [node["metadata"]["name"] for node in busy.kube.nodes()]
        == [machine.hostname for machine in busy.alive()]
        != [name]
    )
    invariants.check()


def test_a_drain_that_a_budget_blocks_for_hours_raises_an_alarm_forces_nothing_and_then_finishes(busy, command):
    (budget,) = busy.apply(pod_budget("web", minAvailable=2))
    delete_node(busy)

    for _ in range(3):
        busy.minute()
        busy.clock.jump(2 * 3600)

    assert (busy.evicted(), len(busy.launched()), len(busy.alive())) == ([], 2, 2)
    assert sum(busy.lambdas.metric("Overdue")) > 0
    assert "PodDisruptionBudget" in command("explain", busy.old.hostname).stdout
    busy.kube.call("DELETE", path_of(budget))
    busy.minutes_until(lambda: busy.old.ended_at and busy.is_at_rest())
    assert (len(busy.running()), len(busy.launched())) == (2, 2)


def test_a_pod_that_tolerates_every_taint_does_not_block_a_deleted_node(busy):
    busy.apply(deployment("operator", 1, "10m", tolerations=[{"operator": "Exists"}]))
    busy.await_scheduler()

    delete_node(busy)
    busy.minutes_until(lambda: busy.old.ended_at)

    assert len(busy.evicted()) == 3


@pytest.mark.parametrize("moment", ["dynamodb.TransactWriteItems", "PATCH /api/v1/nodes"])
def test_case_15_protected_pods_that_land_on_an_empty_node_keep_it(busy, moment):
    busy.empty("web")
    late = [
        pod(f"late-{n}", "10m", metadata={"annotations": {PROTECTION: "true"}}, nodeName=busy.old.hostname)
        for n in range(8)
    ]
    busy.on_call(moment, lambda _: busy.apply(*late))

    busy.box.tick("consolidate")

    assert "arrived" in busy.lambdas.logs("Removal called off")[0]["why"]
    assert (busy.old.ended_at, busy.tainted(), busy.evicted(), len(busy.kube.pods())) == (None, [], [], 8)


def test_a_stale_eviction_does_not_charge_the_budget_for_a_successor_of_the_same_name(busy):
    busy.apply(deployment("db", 2, "10m") | {"kind": "StatefulSet"}, budget := pod_budget("db", maxUnavailable=1))
    busy.wait(lambda: busy.kube.get(path_of(budget))["status"]["disruptionsAllowed"])
    api = KubeApi(busy.kube.transport)
    predecessor = replace(next(each for each in api.pods() if each.name == "db-0"), uid="gone")

    assert not api.evict(predecessor)
    assert not busy.kube.get(path_of(budget))["status"].get("disruptedPods")
