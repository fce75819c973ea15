"""An invocation is killed before and after each distinct write. The points are found by running, not listed."""

import os

import pytest

from joiner.aws import fleet
from joiner.state.lease import Lease
from tests.faults.requests import RequestRun
from tests.faults.scenarios import SCENARIOS, Run
from tests.faults.standby import StandbyRun

# The recovery from one crash meets the next. With 1, each point gets a run to itself, which takes much longer.
CRASHES_PER_RUN = int(os.environ.get("CRASHES_PER_RUN", "12"))
LAUNCH = ["launch", "ec2.CreateFleet", "claim joining", "history Launched", "registered", "claim ready"]
REMOVAL = ["disrupted", "disruption draining", "/eviction", "disruption terminating", "ec2.TerminateInstances"]
REMOVAL += ["history Removed", "finalizers=0", "DELETE /api/v1/nodes", "drop disruption, drop claim"]
STANDBY = ["ec2.CreateFleet", "joiner-standby/pods", "claim stopping", "ec2.StopInstances", "DELETE /api/v1/nodes"]
STANDBY += ["claim stopped", "ec2.StartInstances", "history Started", "disruption draining", "ec2.TerminateInstances"]


def crash_at_every_write(new_run, answered, minutes):
    """Each run crashes at the writes that no earlier run crashed at, until a run finds no such write. Returns them."""
    tried = set()

    def is_new(call):
        return call.is_write and call.label not in tried and not call.invocation.killed and not tried.add(call.label)

    while True:
        run = new_run()
        for _ in range(CRASHES_PER_RUN):
            run.faults.crash(is_new, answered)
        run.begin()
        run.run_for(minutes + CRASHES_PER_RUN)
        run.finish()
        run.loop.clear_cluster()
        if not run.faults.struck:
            return tried


@pytest.mark.parametrize("answered", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_crash_at_any_write_loses_nothing(loop, scenario, answered, record_property):
    tried = crash_at_every_write(lambda: Run(loop, scenario), answered, minutes=4)

    record_property("crash points", sorted(tried))
    expected = LAUNCH + REMOVAL * (scenario != "scale-up")
    assert [part for part in expected if not any(part in label for label in tried)] == []


@pytest.mark.parametrize("answered", [False, True], ids=["before", "after"])
def test_a_crash_at_any_write_loses_no_standby_node_and_leaves_none_running(loop, answered, record_property):
    tried = crash_at_every_write(lambda: StandbyRun(loop), answered, minutes=16)

    record_property("crash points", sorted(tried))
    assert [part for part in STANDBY if not any(part in label for label in tried)] == []


@pytest.mark.parametrize("answered", [False, True], ids=["before", "after"])
def test_a_crash_at_any_write_leaks_no_node_of_a_provisioning_request(loop, answered, record_property):
    tried = crash_at_every_write(lambda: RequestRun(loop), answered, minutes=8)

    record_property("crash points", sorted(tried))
    expected = [*LAUNCH, "provisioningrequests", "disruption replacing", "ec2.TerminateInstances", "history Removed"]
    assert [part for part in expected if not any(part in label for label in tried)] == []


def test_without_the_client_token_a_lost_answer_is_caught_launching_twice(loop, monkeypatch):
    send = fleet.send
    monkeypatch.setattr(
        fleet, "send", lambda aws, request: send(aws, {k: request[k] for k in request.keys() - {"ClientToken"}})
    )
    run = Run(loop, "scale-up")
    run.faults.lose_response(lambda call: call.name == "ec2.CreateFleet")

    run.begin()
    run.run_for(2)

    assert "1 instance(s) beyond those recorded" in run.invariants.violations


@pytest.mark.parametrize("is_fenced", [True, False])
def test_without_the_fence_a_stalled_holder_is_caught_exceeding_the_limit(loop, monkeypatch, is_fenced):
    if not is_fenced:
        monkeypatch.setattr(Lease, "commit", lambda lease, *records, **named: lease._table.write(*records, **named))
    run = Run(loop, "scale-up")
    run.faults.stall(lambda call: "claim launching" in call.label)

    run.begin()
    run.run_for(1)

    assert ("2 nodes under a limit of 1" in run.invariants.violations) != is_fenced
