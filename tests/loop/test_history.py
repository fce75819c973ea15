"""`joiner history`, and what `explain` and `replay` say of the past."""

import json

import pytest

from joiner.model import events
from tests.documents import CAPACITY_TYPE, FAMILY, consolidating, deployment, needs, node_class, node_pool, pod_budget

DAY = 86400
SPOT = [needs(CAPACITY_TYPE, "In", "spot")]


def history(command, *arguments):
    result = command("history", *arguments, "-o", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["events"]


def outline(found):
    return [(each["event"], each["reason"]) for each in found]


def pod_keys(loop):
    return sorted(f"default/{pod['metadata']['name']}" for pod in loop.running())


def test_a_consolidation_is_told_with_its_reason_cost_and_pods_for_thirty_days(loop, command):
    loop.start(consolidating(requirements=[needs(FAMILY, "In", "c7i")]))
    loop.run_fleet(deployment("web", 4, "900m"), pods=4)
    (old,), first_pods = loop.alive(), pod_keys(loop)
    loop.clock.jump(3600)
    loop.rescale(web=1)
    (moved,) = pod_keys(loop)
    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())
    (new,) = loop.alive()

    launch, replacement, removal = found = history(command)

    assert outline(found) == [("Launched", "Pending"), ("Launched", "Underutilized"), ("Removed", "Underutilized")]
    assert [(each["instance"], each["node"], each["pool"]) for each in found] == [
        (machine.instance_id, machine.hostname, "default") for machine in (old, new, old)
    ]
    assert (sorted(launch["pods"]), replacement["pods"], removal["pods"]) == (first_pods, [moved], [moved])
    assert replacement["detail"] == f"it takes pods from {old.hostname}"
    assert [each["hourlyPrice"] for each in found] == pytest.approx([old.price, new.price, old.price])
    assert removal["cost"] == pytest.approx(old.price * (old.ended_at - old.launched_at) / 3600, rel=0.02)

    assert history(command, old.hostname) == history(command, old.instance_id) == [launch, removal]
    assert history(command, old.hostname.partition(".")[0]) == [launch, removal]
    assert history(command, moved.partition("/")[2]) == history(command, "--pool", "default") == found
    assert history(command, "--since", "30m") == [replacement, removal]
    assert "Launched 2 node(s)" in command("history").stdout
    assert "did you mean default?" in command("history", "--pool", "defualt").stderr

    loop.clock.jump(29 * DAY)
    assert (history(command), history(command, "--since", "29d2h")) == ([], found)
    gone = command("explain", old.hostname).stdout
    assert gone.startswith(f"{old.hostname} has gone (Underutilized)")
    assert moved in gone
    assert f"had to leave {old.hostname} (Underutilized" in command("explain", moved).stdout

    loop.clock.jump(2 * DAY)
    assert history(command, "--since", "60d") == []
    assert command("explain", old.hostname).exit_code == 1


def test_an_interruption_is_told_once_however_often_its_notice_comes(loop, command):
    loop.start(node_pool(requirements=SPOT))
    loop.run_fleet(deployment("web", 2), pods=2)
    (old,), pods = loop.alive(), pod_keys(loop)

    loop.box.warn_spot(old.instance_id)
    loop.box.warn_spot(old.instance_id)
    loop.minutes_until(lambda: old.ended_at and len(loop.running()) == 2 and loop.is_at_rest())

    _, interrupted, removed = found = history(command, old.instance_id)
    assert outline(found) == [
        ("Launched", "Pending"),
        ("Interrupted", "SpotInterruption"),
        ("Removed", "SpotInterruption"),
    ]
    assert interrupted["pods"] == removed["pods"] == pods
    assert (interrupted["capacityType"], interrupted["hourlyPrice"]) == ("spot", pytest.approx(old.price))


def test_an_instance_that_someone_else_terminates_is_told(loop, command):
    loop.start()
    loop.run_fleet(deployment("web", 1), pods=1)
    (old,) = loop.alive()

    loop.box.account.end_instance(old.instance_id, "Client.UserInitiatedShutdown", "User initiated shutdown")
    loop.minutes_until(lambda: all(claim.instance_id != old.instance_id for claim in loop.box.state().claims))

    _, interrupted, removed = history(command, old.instance_id)
    assert outline([interrupted, removed]) == [("Interrupted", "InstanceStopped"), ("Removed", "InstanceStopped")]
    assert "User initiated shutdown" in removed["detail"]


def test_a_move_that_a_pause_calls_off_is_told_with_the_reason_for_the_pause(loop, command):
    loop.start()
    loop.run_fleet(deployment("web", 1), pods=1)
    (old,), pods = loop.alive(), pod_keys(loop)
    loop.redeploy(node_pool(), node_class(tags={"new": "yes"}))
    loop.box.tick("consolidate")

    paused = json.loads(command("pause", "--reason", "incident\n\x1b[31m4711", "-o", "json").stdout)
    loop.box.deliver()

    reason = "incident \\x1b[31m4711"
    assert paused["pauses"] == [{"scope": "cluster", "until": None, "reason": reason}]
    _, called_off = history(command, old.hostname)
    assert (called_off["event"], called_off["reason"], called_off["pods"]) == ("CalledOff", "Drifted", pods)
    for text in (called_off["detail"], command("status").stdout, command("explain", old.hostname).stdout):
        assert f"({reason})" in text
    assert reason in command("pause", "--for", "2d").stdout
    command("resume")
    assert reason not in command("pause").stdout


def test_replay_has_the_removals_of_a_pass_that_is_repeated_or_crashes(loop, command):
    loop.start(node_pool(disruption={"consolidateAfter": "0s"}))
    loop.run_fleet(deployment("one", 1, "5"), pods=1)
    loop.submit(deployment("two", 1, "5"), pending=1)
    loop.settle(lambda: len(loop.running()) == 2 and loop.claims_settled(), tick=["provision"])
    loop.apply(pod_budget("unrelated", maxUnavailable=1))

    def replayed_removals():
        loop.box.bus.archive.clear()
        decisions = json.loads(command("replay", "--since", "1d", "-o", "json").stdout)["decisions"]
        return sorted({removal.split()[0] for each in decisions for removal in each["then"]["remove"]})

    def wake_again(_):
        loop.lambdas.invoke("consolidate", loop.box.bus.envelope("joiner", events.CONSOLIDATE_REQUESTED, {}))

    first, second = loop.alive()
    loop.rescale(one=0)
    loop.on_call("GET /api/v1/pods", wake_again)
    loop.minutes_until(lambda: first.ended_at)
    assert replayed_removals() == [first.hostname]

    def crash_once_recorded(call):
        call.invocation.killed |= call.answered and "disruption replacing" in call.label

    loop.rescale(two=0)
    loop.lambdas.hooks.append(crash_once_recorded)
    loop.minutes_until(lambda: loop.box.state().disruptions)
    assert replayed_removals() == sorted([first.hostname, second.hostname])
