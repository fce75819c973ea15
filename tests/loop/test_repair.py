import pytest

from tests.documents import cluster, deployment, node_pool, pod_budget, pod_term, required


@pytest.fixture
def three(loop):
    loop.start(node_pool(disruption={"budgets": [{"nodes": "0"}]}))
    loop.run_fleet(deployment("web", 3, affinity=required("podAntiAffinity", pod_term("web"))), pods=3)
    loop.old = loop.launched()
    return loop


def after(loop, minutes):
    loop.clock.jump(60 * minutes)
    loop.box.tick("consolidate")
    return [line["reason"] for line in loop.lambdas.logs("Interruption")]


@pytest.mark.parametrize(
    ("condition", "minutes"), [("Ready", 30), ("KernelReady", 30), ("AcceleratedHardwareReady", 10)]
)
def test_a_node_that_stays_unhealthy_is_replaced_whatever_the_budgets(three, condition, minutes):
    name = three.old[0].hostname
    three.apply(pod_budget("web", minAvailable=3))
    if condition == "Ready":
        three.box.kubelets.set_ready(name, False)
    else:
        three.box.kubelets.report(name, condition, "False")

    assert after(three, 0) == after(three, minutes - 1) == []
    assert after(three, 1) == ["Unhealthy"]
    three.clock.jump(240)
    three.minutes_until(lambda: three.old[0].ended_at and len(three.running()) == 3)
    assert len(three.launched()) == 4


def test_a_recovery_restarts_the_wait_and_many_failures_at_once_halt_repair(three, command):
    first, second = (machine.hostname for machine in three.old[:2])
    for ready, minutes in ((False, 0), (True, 20), (False, 1)):
        three.box.kubelets.set_ready(first, ready)
        after(three, minutes)
    assert after(three, 20) == []

    three.box.kubelets.set_ready(second, False)

    assert after(three, 1) == after(three, 120) == []
    assert three.lambdas.metric("RepairsHalted")[-1] == 1
    assert "repair is halted, as 2 of the 3 nodes" in command("explain", first).stdout
    three.box.kubelets.set_ready(second, True)
    three.redeploy(cluster(repair=False), node_pool())
    assert after(three, 1) == []
    three.redeploy(node_pool())
    assert after(three, 1) == ["Unhealthy"]


def test_failed_status_checks_and_scheduled_events_are_found_with_no_notice(three, command):
    ec2, ids = three.box.account.instances, [machine.instance_id for machine in three.old]
    ec2.impair(ids[0])
    ec2.schedule(ids[2], "system-reboot", three.clock.now() + 86400, "[Completed] Scheduled reboot")
    assert after(three, 1) == []

    command("pause")
    assert after(three, 2) == []
    command("resume")
    ec2.schedule(ids[1], "instance-retirement", three.clock.now() + 86400)

    assert sorted(after(three, 1.1)) == ["ScheduledEvent", "StatusCheckFailed"]
    three.minutes_until(lambda: len(three.alive()) == len(three.running()) == 3 and three.is_at_rest())
    assert [bool(machine.ended_at) for machine in three.old] == [True, True, False]
