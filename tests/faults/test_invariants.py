"""The invariants about money and the history can fail: each is shown a fault that it is there to catch."""

import math

import pytest

from joiner.planning.nodeclaim import failed_launches
from joiner.state.table import Table
from tests.documents import FAMILY, consolidating, deployment, needs, pod_budget
from tests.faults.scenarios import Run
from tests.invariants import MOST_TRIES, PROTECTION, Invariants


@pytest.mark.parametrize("backs_off", [True, False])
def test_without_back_offs_instances_that_die_are_caught_being_launched_again_and_again(loop, monkeypatch, backs_off):
    if not backs_off:
        monkeypatch.setattr(failed_launches, "after_ending", lambda *_: [])
    run = Run(loop, "scale-up")
    run.faults.nodes.end_new_instances(math.inf)

    run.begin()
    run.run_for(2)

    assert any(f"more than {MOST_TRIES} launches" in each for each in run.invariants.violations) != backs_off


def test_a_consolidation_that_leaves_both_fleets_is_caught(loop):
    """The pods are protected once one has moved, so that neither the old node nor its replacement can go."""
    loop.start(consolidating(requirements=[needs(FAMILY, "In", "c7i")]))
    loop.run_fleet(deployment("web", 17, "900m"), pods=17)
    loop.rescale(web=6)
    invariants = Invariants(loop)
    loop.box.tick("consolidate")
    loop.apply(pod_budget("web", maxUnavailable=1))
    loop.box.pods.becomes_ready = lambda _: False
    loop.minutes_until(loop.evicted)
    for pod in loop.running():
        protected = {"metadata": {"annotations": {PROTECTION: "true"}}}
        loop.kube.patch(f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}", protected)
    loop.minutes_until(loop.is_at_rest)

    invariants.check_cost_at_rest()

    (violation,) = invariants.violations
    assert violation.endswith("before a consolidation")


def test_a_history_that_is_written_after_its_transaction_is_caught_losing_a_launch_to_a_crash(loop, monkeypatch):
    write = Table.write

    def in_two_steps(table, put=(), delete=(), history=(), fence=None):
        stored = write(table, put, delete, (), fence)
        if history:
            write(table, history=history)
        return stored

    monkeypatch.setattr(Table, "write", in_two_steps)
    run = Run(loop, "scale-up")
    run.faults.crash(lambda call: call.is_write and "claim joining" in call.label, answered=True)

    run.begin()
    run.run_for(3)
    run.invariants.check_history()

    assert run.invariants.violations == [f"the history has 0 Launched for {loop.alive()[0].hostname}, and not 1"]
