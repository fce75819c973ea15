"""Empty nodes are removed, but only if they pass the termination checks."""

import pytest

from joiner.model.records.disruptions import DisruptionPhase
from joiner.state.lease import LEASE_SECONDS
from joiner.state.table import key
from tests.documents import daemon_set, deployment, node, node_pool, pod

DISRUPTED = "karpenter.sh/disrupted"


@pytest.fixture
def idle(loop):
    """One node that has been empty for longer than consolidateAfter."""
    loop.start()
    loop.run_fleet(deployment("web", 2), pods=2)
    loop.empty("web")
    loop.name = loop.launched()[0].hostname
    return loop


def assert_spared(loop):
    assert len(loop.alive()) == 1
    assert DISRUPTED not in loop.taints(loop.name)
    assert loop.box.state().disruptions == ()


def test_a_node_with_only_daemon_pods_goes_after_consolidate_after(loop):
    loop.start(node_pool(disruption={"consolidateAfter": "10m"}))
    loop.apply(daemon_set("agent"))
    loop.submit(deployment("web", 2), pending=2)
    loop.settle(lambda: len(loop.running()) == 3 and loop.claims_settled(), tick=["provision"])
    loop.empty("web")

    loop.clock.jump(480)
    loop.box.tick("consolidate")
    assert len(loop.alive()) == 1
    loop.clock.jump(60)
    loop.box.tick("consolidate")

    assert loop.alive() == loop.kube.nodes() == []
    assert loop.box.state().claims == loop.box.state().disruptions == ()
    assert sum(loop.lambdas.metric("NodesRemoved")) == 1
    loop.box.deliver()  # the echo of its own termination
    assert loop.lambdas.metric("Interruptions") == []


def test_terminating_is_committed_before_ec2_is_called_and_only_after_the_taint_has_settled(idle):
    seen = []
    idle.on_call(
        "ec2.TerminateInstances", lambda _: seen.append((idle.box.state(), idle.taints(idle.name), idle.clock.now()))
    )

    idle.box.tick("consolidate")

    ((state, taints, moment),) = seen
    assert state.disruptions[0].phase is DisruptionPhase.TERMINATING
    assert DISRUPTED in taints
    assert moment - state.disruptions[0].tainted_at >= 5


@pytest.mark.parametrize(
    "moment",
    ["PATCH /api/v1/nodes", "GET /api/v1/pods?fieldSelector=spec.nodeName%3D&"],
    ids=["at the taint", "at termination"],
)
def test_a_pod_that_lands_during_a_removal_calls_it_off(idle, moment):
    idle.on_call(moment, lambda _: idle.apply(pod("late", nodeName=idle.name)))

    idle.box.tick("consolidate")

    assert_spared(idle)
    assert "default/late" in idle.lambdas.logs("Removal called off")[0]["why"]
    assert [each["metadata"]["name"] for each in idle.kube.pods()] == ["late"]


def test_an_unbound_pod_whose_volume_has_selected_the_node_keeps_it(idle):
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "data", "annotations": {"volume.kubernetes.io/selected-node": idle.name}},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    idle.apply(claim, pod("db", volumes=volumes, schedulerName="slow"))

    idle.box.tick("consolidate")

    assert_spared(idle)
    assert "default/db" in idle.lambdas.logs("Removal called off")[0]["why"]


def test_do_not_disrupt_set_during_a_removal_calls_it_off(idle):
    protect = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}
    idle.on_call("PATCH /api/v1/nodes", lambda _: idle.kube.patch(f"/api/v1/nodes/{idle.name}", protect))

    idle.box.tick("consolidate")

    assert_spared(idle)


def test_an_instance_that_has_lost_its_tags_is_never_ended(idle):
    untag = {"Resources": [idle.launched()[0].instance_id], "Tags": [{"Key": "joiner.dev/cluster"}]}
    idle.on_call("PATCH /api/v1/nodes", lambda _: idle.box.aws.call("ec2", "delete_tags", **untag))

    idle.box.tick("consolidate")
    idle.clock.jump(3600)
    idle.box.tick("consolidate")

    assert_spared(idle)
    assert idle.box.state().claims == ()


def test_a_failed_read_of_pods_ends_nothing(idle):
    idle.time_out("GET /api/v1/pods?fieldSelector=spec.nodeName%3D&", times=1000)

    with pytest.raises(Exception, match="timed out"):
        idle.box.tick("consolidate")

    assert len(idle.alive()) == 1


def test_an_item_of_an_unknown_format_blocks_termination(idle):
    future = key("claim", "future") | {"format": {"N": "2"}}
    idle.on_call("PATCH /api/v1/nodes", lambda _: idle.box.table.call("put_item", Item=future))

    idle.box.tick("consolidate", "consolidate")
    assert len(idle.alive()) == 1
    assert idle.lambdas.metric("UnreadableItems") == [1]

    idle.box.table.call("delete_item", Key=key("claim", "future"))
    idle.box.tick("consolidate")
    assert idle.alive() == []


@pytest.mark.parametrize("call", ["PATCH /api/v1/nodes", "ec2.TerminateInstances", "DELETE /api/v1/nodes"])
def test_a_removal_resumes_from_its_record_after_a_crash(idle, call):
    idle.crash_at(call, answered=True)
    idle.box.tick("consolidate")
    assert len(idle.box.state().disruptions) == 1

    idle.clock.jump(LEASE_SECONDS)
    idle.box.tick("consolidate")

    assert idle.alive() == idle.kube.nodes() == []
    assert idle.box.state().claims == idle.box.state().disruptions == ()


def test_a_node_that_joiner_did_not_launch_is_left_alone(loop):
    loop.start()
    loop.apply(node("karpenters", spec={"providerID": "aws:///us-east-1a/i-0123456789abcdef0"}))

    for _ in range(2):
        with loop.recording() as calls:
            loop.box.tick("provision", "consolidate")
        loop.clock.jump(3600)

    assert [call for call in calls if call.startswith(("PATCH", "DELETE", "ec2.Terminate"))] == []
    assert len(loop.kube.nodes()) == 1


def test_unreadable_configuration_is_an_error_and_removes_nothing(idle):
    idle.box.deploy(idle.box.config)
    settings = idle.lambdas.settings
    idle.box.aws.call("s3", "delete_object", Bucket=settings.config_bucket, Key=settings.config_key)

    with pytest.raises(Exception, match="cannot read the configuration"):
        idle.box.tick("consolidate")

    assert_spared(idle)
