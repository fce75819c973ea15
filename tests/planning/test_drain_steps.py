import pytest
from msgspec.structs import replace

from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.taints import DISRUPTED, Toleration
from joiner.model.records.disruptions import DisruptionPhase, Target, begin
from joiner.model.records.reasons import Reason
from joiner.planning.disruption.drain_steps import Action, ObservedNode, next_step

TARGET = Target("i-1", "default", 0, "n")
TAINTED = Node("n", "i-1", taints=(DISRUPTED,), ready=True)
APP = Pod("default", "app", PodShape(()), uid="1", node="n", owner_kind="ReplicaSet")
CRITICAL = replace(APP, name="dns", priority=2_000_000_000)
DAEMON = replace(APP, name="logs", owner_kind="DaemonSet")
CRITICAL_DAEMON = replace(CRITICAL, name="proxy", owner_kind="DaemonSet")
PROTECTED = replace(APP, protected_by="karpenter.sh/do-not-disrupt")
TOLERANT = replace(APP, shape=PodShape((), tolerations=(Toleration(operator="Exists"),)))


def draining(reason, deadline=120, **fields):
    return replace(begin(reason, TARGET, 0, deadline), phase=DisruptionPhase.DRAINING, tainted_at=0, **fields)


def step(disruption, pods, now, node=TAINTED, **seen):
    return next_step(disruption, ObservedNode((node,), tuple(pods), **seen), now)


def test_a_node_that_has_lost_its_taint_is_tainted_again():
    assert step(draining(Reason.EMPTY), [], 60, Node("n", "i-1")).action is Action.TAINT


@pytest.mark.parametrize("phase", [DisruptionPhase.REPLACING, DisruptionPhase.DRAINING])
def test_no_pod_is_evicted_while_its_room_is_not_ready(phase):
    waiting = replace(draining(Reason.DRIFTED, awaits_room=True), phase=phase)

    assert step(waiting, [APP], 10).action in (Action.AWAIT_ROOM, Action.WAIT)


def test_the_grace_period_runs_from_the_start_of_the_drain_and_not_of_the_replacement():
    replacing = replace(draining(Reason.DRIFTED, grace_seconds=300), phase=DisruptionPhase.REPLACING)

    assert not replacing.is_past_forced_deadline(1000)
    assert step(replacing, [APP], 1000).record.deadline == 1300


def test_pods_leave_in_four_tiers_and_each_waits_until_the_last_has_gone():
    left, drift = [APP, DAEMON, CRITICAL, CRITICAL_DAEMON], draining(Reason.DRIFTED)

    while left:
        assert step(drift, left[::-1], 10).evict == (left[0],)
        assert step(drift, [replace(left[0], deletion_timestamp=40), *left[1:]], 11).action is Action.WAIT
        left.pop(0)

    assert step(drift, [], 12, volumes=("pv-1",)).reason == "volume pv-1 is still attached"
    assert step(drift, [], 12).action is Action.APPROVE_TERMINATION


@pytest.mark.parametrize("held", [PROTECTED, TOLERANT])
def test_an_interruption_deletes_a_pod_that_is_not_to_be_evicted_in_time_for_its_grace(held):
    assert step(draining(Reason.SPOT_INTERRUPTION), [held], 80).action is Action.WAIT
    assert step(draining(Reason.SPOT_INTERRUPTION), [held], 86).delete == (held,)


def test_a_protected_pod_blocks_a_deleted_node_for_ever_unless_the_pool_has_a_grace_period():
    assert step(draining(Reason.NODE_DELETED), [PROTECTED], 10**6).action is Action.WAIT
    assert step(draining(Reason.NODE_DELETED, grace_seconds=120), [PROTECTED], 86).delete == (PROTECTED,)


@pytest.mark.parametrize(
    ("disruption", "action"),
    [
        (draining(Reason.DRIFTED), Action.CANCEL),
        (draining(Reason.UNDERUTILIZED, grace_seconds=120), Action.CANCEL),
        (draining(Reason.DRIFTED, grace_seconds=120), Action.WAIT),
        (draining(Reason.EXPIRED, forceful=True), Action.WAIT),
    ],
)
def test_a_protected_pod_that_lands_late_is_never_evicted(disruption, action):
    assert step(disruption, [PROTECTED], 10).action is action


def test_a_pod_that_tolerates_the_taint_is_evicted_once_and_its_successor_does_not_block_the_node():
    started = step(replace(draining(Reason.NODE_DELETED), phase=DisruptionPhase.REPLACING), [TOLERANT], 0).record

    assert step(started, [TOLERANT], 10).evict == (TOLERANT,)
    assert step(started, [replace(TOLERANT, uid="2")], 11).action is Action.APPROVE_TERMINATION


def test_a_consolidation_stops_evicting_and_untaints_its_node_when_a_moved_pod_finds_no_room():
    merging, pending = draining(Reason.UNDERUTILIZED, workloads=(APP.workload,)), (replace(APP, node=""),)

    noted = step(merging, [APP], 10, pending=pending).record

    assert step(noted, [APP], 20, pending=pending).action is Action.WAIT
    assert step(noted, [APP], 26, pending=pending).backs_off
    assert step(noted, [APP], 26).record.pending_since is None


CHOSEN = ["Empty", "Underutilized", "Drifted", "Expired", "PoolRemoved", "HandedBack", "Rebalance"]
CHOSEN += ["Asleep", "ScaledIn", "SpotShare", "LeavingZone", "MakingRoom"]
NOT_CHOSEN = ["NeverJoined", "NodeDeleted", "SpotInterruption", "InstanceStopped", "ReservationReclaimed"]
NOT_CHOSEN += ["ScheduledEvent", "StatusCheckFailed", "Unhealthy"]


@pytest.mark.parametrize("reason", [Reason(name) for name in CHOSEN + NOT_CHOSEN])
def test_a_pause_cancels_what_joiner_chose_and_nothing_else(reason):
    chosen = reason in CHOSEN

    assert (step(draining(reason), [], 10, pause="paused").action is Action.CANCEL) == chosen
