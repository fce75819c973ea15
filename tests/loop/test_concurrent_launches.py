"""A burst's CreateFleet calls go out together and within EC2's rate limit, and emergencies go first."""

import threading

from botocore.exceptions import ClientError

from joiner.state.lease import LEASE_SECONDS, Lease
from tests.documents import CAPACITY_TYPE, deployment, needs, node_pool, pod
from tests.harness import TIMEOUT_SECONDS

TEAM = "example.com/team"


def start_pool(loop):
    loop.start(node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot"), needs(TEAM, "Exists")]), types=["c7i.large"])


def submit_burst(loop, count):
    """Each pod needs a node with a label of its own, and so a call of its own."""
    loop.submit(*(pod(f"t{n}", nodeSelector={TEAM: f"t{n}"}) for n in range(count)), pending=count)


def position_of(loop, team):
    """How many calls were begun before the last one for this team."""
    token = [machine.token for machine in loop.launched() if f"{TEAM}={team}".encode() in machine.user_data][-1]
    return [line["launch"] for line in loop.lambdas.logs("Claims recorded")].index(token)


def test_calls_overlap(loop):
    start_pool(loop)
    submit_burst(loop, 3)
    all_in_flight = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    loop.on_call("ec2.CreateFleet", lambda _: all_in_flight.wait(), times=3)

    loop.box.tick("provision")

    assert [claim.phase for claim in loop.box.state().claims] == ["joining"] * 3


def test_a_long_burst_stays_within_the_rate_limit_of_ec2(loop):
    start_pool(loop)
    submit_burst(loop, 56)

    loop.box.tick("provision")

    times = sorted(machine.launched_at for machine in loop.launched())
    assert len(times) == 56
    assert all(count <= 50 + 5 * (moment - times[0]) for count, moment in enumerate(times, 1))


def test_the_lease_outlives_a_slow_call(loop):
    start_pool(loop)
    submit_burst(loop, 1)
    renewed, taken = threading.Event(), []

    def take_long(_):
        loop.on_call("dynamodb.UpdateItem", lambda _: renewed.set(), answered=True)
        loop.clock.jump(LEASE_SECONDS - 1)
        assert renewed.wait(TIMEOUT_SECONDS)
        loop.clock.jump(2)
        taken.append(Lease.take_or_flag_rerun(loop.box.table, loop.clock, "consolidate"))

    loop.on_call("ec2.CreateFleet", take_long)
    loop.box.tick("provision")

    assert taken == [None]


def test_calls_that_are_throttled_together_count_as_one_throttle_and_the_others_are_kept(loop):
    def throttle(_):
        response = {"Error": {"Code": "RequestLimitExceeded"}, "ResponseMetadata": {"HTTPStatusCode": 503}}
        raise ClientError(response, "CreateFleet")

    start_pool(loop)
    submit_burst(loop, 6)
    loop.on_call("ec2.CreateFleet", throttle, times=4)

    loop.box.tick("provision")

    assert [line["seconds"] for line in loop.lambdas.logs("Launches throttled")] == [2]
    assert len(loop.launched()) == 6


def test_a_spot_replacement_overtakes_the_rest_of_a_burst(loop):
    start_pool(loop)
    loop.run_fleet(deployment("web", 1, nodeSelector={TEAM: "web"}), pods=1)
    (victim,) = loop.launched()
    submit_burst(loop, 25)

    def warn(_):
        loop.box.warn_spot(victim.instance_id)
        loop.box.deliver()  # the node is drained and gone before provision looks again
        loop.await_scheduler()

    loop.on_call("ec2.CreateFleet", warn, answered=True)
    loop.on_call("ec2.CreateFleet", lambda _: loop.clock.jump(0.3), times=100)
    loop.clock.jump(11)
    loop.box.tick("provision")
    loop.box.deliver()

    assert (position_of(loop, "web"), len(loop.launched())) == (1 + 10, 1 + 26)


def test_a_critical_pod_goes_first(loop):
    start_pool(loop)
    submit_burst(loop, 12)
    loop.submit(pod("zz", nodeSelector={TEAM: "zz"}, priorityClassName="system-cluster-critical"), pending=13)

    loop.box.tick("provision")

    assert position_of(loop, "zz") == 0


def test_a_pause_stops_a_burst(loop, command):
    start_pool(loop)
    submit_burst(loop, 25)
    loop.on_call("ec2.CreateFleet", lambda _: command("pause", "--all"))

    loop.box.tick("provision")

    assert 1 <= len(loop.launched()) <= 10
