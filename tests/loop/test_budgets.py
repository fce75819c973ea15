import os
import random

import pytest

from joiner.model import events
from tests.documents import (
    consolidating,
    daemon_set,
    deployment,
    node_class,
    node_pool,
    pod_budget,
    pod_term,
    required,
)
from tests.invariants import PROTECTION, Invariants

DAY = 86400


def test_three_budgets_together_allow_3_of_30_empty_nodes_at_15_00_and_5_at_23_00(loop):
    some = ["Empty", "Drifted"]
    budgets = [
        {"nodes": "10%", "schedule": "0 14 * * *", "duration": "8h", "reasons": some},
        {"nodes": "50%", "reasons": some},
        {"nodes": "5"},
    ]
    loop.start(node_pool(disruption={"budgets": budgets}))
    loop.run_fleet(deployment("web", 30, affinity=required("podAntiAffinity", pod_term("web"))), pods=30)
    loop.empty("web")

    for hour, allowed in ((15, 3), (23, 5)):
        loop.clock.jump((hour * 3600 - loop.clock.now()) % DAY)
        before, leaving = len(loop.alive()), []

        loop.on_call("PATCH /api/v1/nodes", lambda _, leaving=leaving: leaving.extend(loop.box.state().disruptions))
        loop.box.bus.route(loop.box.bus.envelope("joiner", events.BUDGET_WINDOW, {}))
        loop.lambdas.invoke(*list(loop.box.due())[-1])

        assert len(leaving) == before - len(loop.alive()) == allowed


def test_a_window_that_closes_while_the_replacement_boots_calls_the_removal_off(loop):
    frozen = {"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}
    loop.start(consolidating(budgets=["100%", frozen]))
    loop.run_fleet(deployment("web", 4, "900m"), pods=4)
    loop.rescale(web=1)
    loop.clock.jump((9 * 3600 - 30 - loop.clock.now()) % DAY)
    loop.box.tick("consolidate")
    assert len(loop.tainted()) == 1

    loop.minute()

    assert (loop.tainted(), loop.evicted(), loop.box.state().backoffs) == ([], [], ())


@pytest.mark.parametrize("seed", range(int(os.environ.get("BUDGET_SEEDS", "3"))))
def test_no_sequence_of_passes_breaks_a_budget_or_a_protection_and_a_steady_cluster_stops_changing(loop, seed):
    rng = random.Random(seed)
    budget = rng.choice(["1", "2", "34%"])
    pool = consolidating(budgets=[budget], disruption={"consolidateAfter": rng.choice(["0s", "1m"])})
    loop.start(pool)
    invariants, names = Invariants(loop, budget), ["a", "b", "c", "keep"]
    loop.apply(daemon_set("agent", "100m"), pod_budget("a", maxUnavailable=1))
    for name in names:
        notes = {PROTECTION: "true"} if name == "keep" else {}
        size = rng.choice(["400m", "900m", "1700m"]), rng.choice(["512Mi", "3Gi", "6Gi"])
        loop.apply(deployment(name, 1 if notes else rng.randint(2, 7), *size, annotations=notes))
        loop.await_scheduler()
        loop.minute()
    changes = [
        lambda: loop.rescale(**{rng.choice(names[:3]): rng.randint(0, 7)}),
        lambda: loop.rescale(**{name: rng.randint(0, 2) for name in names}),
        lambda: loop.redeploy(pool, node_class(tags={"round": str(rng.random())})),
        lambda: loop.box.tick("consolidate", "consolidate"),
        lambda: loop.box.tick("provision"),
        lambda: loop.box.kubelets.boot(),
        lambda: loop.clock.jump(rng.choice([20, 90])),
        loop.box.deliver,
        loop.minute,
    ]

    for _ in range(16):
        rng.choice(changes)()

    def activity():
        return len(loop.launched()), len(loop.lambdas.logs("Removal planned"))

    still = 0
    for _ in range(60):
        before = activity()
        loop.minute()
        still = still + 1 if activity() == before and loop.is_at_rest() else 0
        loop.clock.jump(DAY * (still > 0))  # past any back-off
        if still == 4:
            break
    assert still == 4
    assert invariants.most_at_once > 0
    invariants.check()
