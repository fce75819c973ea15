import pytest
from msgspec.structs import replace

from joiner.model.claims import ClaimPhase
from joiner.model.disruptions import Phase, Reason, Target, begin
from joiner.model.nodes import Node
from joiner.model.pods import Pod, Shape
from joiner.model.taints import DISRUPTED, Toleration
from joiner.planning.steps import Action, next_step

TARGET = Target("i-1", "default", 0, "n")
TAINTED = [Node("n", "i-1", taints=(DISRUPTED,))]
APP = Pod("default", "app", Shape(()), node="n")
CRITICAL = replace(APP, name="dns", priority=2_000_000_000)


def draining(reason, deadline=120):
    return replace(begin(reason, TARGET, 0, deadline), phase=Phase.DRAINING, tainted_at=0)


def test_a_node_that_has_lost_its_taint_is_tainted_again():
    assert next_step(draining(Reason.EMPTY), [Node("n", "i-1")], [], {}, 60).action is Action.TAINT


@pytest.mark.parametrize(
    ("claims", "action"),
    [({"c": ClaimPhase.JOINING}, Action.WAIT), ({"c": ClaimPhase.READY}, Action.START_DRAINING), ({}, Action.ABANDON)],
)
def test_a_voluntary_drain_waits_for_its_replacements(claims, action):
    replacing = replace(draining(Reason.NODE_DELETED), phase=Phase.REPLACING, replacements=("c",))

    assert next_step(replacing, TAINTED, [APP], claims, 10).action is action


def test_critical_pods_leave_only_once_the_others_have_gone():
    spot = draining(Reason.SPOT_INTERRUPTION)

    assert next_step(spot, TAINTED, [APP, CRITICAL], {}, 1).evict == (APP,)
    assert next_step(spot, TAINTED, [replace(APP, deleted_by=31), CRITICAL], {}, 2).action is Action.WAIT
    assert next_step(spot, TAINTED, [CRITICAL], {}, 3).evict == (CRITICAL,)


@pytest.mark.parametrize(
    "held",
    [replace(APP, do_not_disrupt=True), replace(APP, shape=Shape((), tolerations=(Toleration(operator="Exists"),)))],
)
def test_only_a_forced_deadline_removes_a_pod_that_is_not_to_be_evicted(held):
    assert next_step(draining(Reason.NODE_DELETED), TAINTED, [held], {}, 10**6).action is Action.WAIT
    assert next_step(draining(Reason.SPOT_INTERRUPTION), TAINTED, [held], {}, 80).action is Action.WAIT
    assert next_step(draining(Reason.SPOT_INTERRUPTION), TAINTED, [held], {}, 86).delete == (held,)
