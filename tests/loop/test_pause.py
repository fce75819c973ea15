"""`joiner pause`, `resume` and `explain`."""

import json
import re

import pytest

from tests.documents import CAPACITY_TYPE, consolidating, deployment, needs, node_pool, pod_budget

WRITES = ("PATCH", "POST", "DELETE", "ec2.Create", "ec2.Terminate", "dynamodb.Transact", "dynamodb.Update", "s3.Put")


@pytest.fixture
def oversized(loop):
    loop.pools = [consolidating(requirements=[needs(CAPACITY_TYPE, "In", "spot")], weight=9), node_pool("other")]
    loop.start(*loop.pools, types=("c7i.large", "c7i.2xlarge"))
    loop.run_fleet(deployment("web", 8, "900m"), pods=8)
    loop.rescale(web=2)
    (loop.old,) = loop.launched()
    return loop


def explained(command, name):
    report = json.loads(command("explain", name, "-o", "json").stdout)
    return report["verdict"], report["code"]


def test_a_pause_cancels_a_drain_in_mid_course_and_outlives_a_deploy_while_launches_and_interruptions_go_on(
    oversized, command
):
    loop, name = oversized, oversized.old.hostname
    loop.box.tick("consolidate")
    assert explained(command, name) == ("remove", "Underutilized")
    loop.apply(pod_budget("web", minAvailable=2))
    loop.minute()
    assert loop.box.state().disruptions[0].phase == "draining"

    result = command("pause")
    loop.box.deliver()

    assert result.stdout == "test: voluntary disruption is paused until joiner resume\n"
    assert (loop.tainted(), loop.box.state().disruptions) == ([], ())
    loop.redeploy(*loop.pools)
    loop.minute()
    assert explained(command, name) == ("keep", "Paused")
    assert len(loop.alive()) == 2
    loop.apply(deployment("more", 1, "7"))
    loop.minutes_until(lambda: len(loop.running()) == 3)
    loop.box.warn_spot(loop.old.instance_id)
    loop.minutes_until(lambda: loop.old.ended_at)


def test_a_pools_pause_blocks_that_pool_alone_and_ends_by_itself(oversized, command):
    command("pause", "--pool", "default", "--for", "2h", "--cluster", "test")
    command("pause", "--pool", "other")
    oversized.clock.jump(7000)
    oversized.box.tick("consolidate")
    assert oversized.tainted() == []

    oversized.clock.jump(200)
    oversized.box.tick("consolidate")

    assert oversized.tainted() == [oversized.old.hostname]
    assert command("resume").stdout == "test: voluntary disruption in pool other is resumed\n"


def test_a_pause_that_comes_during_a_pass_stops_it_from_recording_anything(oversized, command):
    seen = []

    def pause_in_the_confirming_pass(call):
        if call.name.startswith("GET /apis/policy") and call.answered and seen.append(call) is None and len(seen) == 2:
            command("pause")

    oversized.lambdas.hooks.append(pause_in_the_confirming_pass)
    oversized.box.tick("consolidate")

    assert len(seen) >= 2
    assert (len(oversized.launched()), oversized.box.state().disruptions) == (1, ())


def test_pausing_all_stops_every_write_until_resumed(oversized, command):
    loop = oversized
    loop.box.tick("consolidate")
    loop.submit(deployment("more", 1, "7"), pending=1)
    command("pause", "--all")
    loop.box.warn_spot(loop.old.instance_id)

    with loop.recording() as calls:
        loop.minute()

    assert [call for call in calls if call.startswith(WRITES)] == []
    assert "every write is paused" in command("explain", "pod/new").stderr
    assert json.loads(command("resume", "-o", "json").stdout) == {"cluster": "test", "pauses": []}
    loop.minutes_until(lambda: len(loop.running()) == 3)


def test_explain_gives_the_reason_that_a_node_stays(oversized, command):
    oversized.apply(pod_budget("web", minAvailable=2))
    oversized.box.tick("consolidate")

    first, second, third = command("explain", oversized.old.instance_id).stdout.splitlines()

    assert first == f"{oversized.old.hostname} stays (PodDisruptionBudget): default/web allows no disruption"
    assert "spot c7i.2xlarge" in second
    assert re.fullmatch(r"  image ami-\w+, kubelet v1\.[0-9]+\.0", third)
    (event,) = oversized.events("DisruptionBlocked")
    assert event["message"] == "Joiner keeps this node (PodDisruptionBudget): default/web allows no disruption"


def test_a_mistake_is_refused_with_its_cause_and_pauses_nothing(loop, command):
    loop.start()
    mistakes = {
        ("pause", "--pool", "defualt"): (1, "has no pool defualt; did you mean default?"),
        ("pause", "--pool", ""): (1, "has no pool"),
        ("resume", "--pool", "defualt"): (1, "has no pool defualt"),
        ("pause", "--cluster", "prod"): (1, "not deployed for the cluster prod in us-east-1; it is deployed for test"),
        ("pause", "--region", "eu-west-1"): (1, "not deployed in eu-west-1"),
        ("pause", "--for", "2"): (2, "is not a duration"),
        ("pause", "--for", "0s"): (2, "more than 0s"),
        ("pause", "--all", "--pool", "default"): (2, "leave out --pool"),
        ("explain", "ip-1"): (1, "has no node ip-1"),
    }

    for arguments, (status, cause) in mistakes.items():
        result = command(*arguments)
        assert (result.exit_code, cause in result.stderr) == (status, True), result.stderr
    assert loop.box.state().pauses.scopes == {}
