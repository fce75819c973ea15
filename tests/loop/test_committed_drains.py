"""A consolidation that has begun to evict is finished, and one that is cancelled or paused stops evicting."""

import random

import pytest

from tests.documents import FAMILY, consolidating, deployment, needs, node_pool, pod_budget
from tests.invariants import PROTECTION, Invariants

EVICTION = "POST /api/v1/namespaces/default/pods/"


@pytest.fixture
def oversized(loop):
    """One c7i.4xlarge whose six pods fit on a c7i.large and a c7i.xlarge."""
    loop.start(consolidating(requirements=[needs(FAMILY, "In", "c7i")]))
    loop.run_fleet(deployment("web", 17, "900m"), pods=17)
    loop.rescale(web=6)
    (loop.old,) = loop.launched()
    return loop


def hourly_cost(loop):
    return sum(claim.offering.price for claim in loop.box.state().claims)


@pytest.mark.parametrize("arguments", [(), ("--all",)], ids=["disruption", "all"])
def test_a_pause_stops_evictions_that_are_already_queued(oversized, command, arguments):
    def pause_during_a_slow_eviction(_):
        command("pause", *arguments)
        oversized.clock.jump(3)

    oversized.on_call(EVICTION, pause_during_a_slow_eviction, answered=True)

    oversized.minutes_until(oversized.evicted)

    assert len(oversized.evicted()) == 1


def test_the_replacements_of_a_cancelled_consolidation_do_not_wait_for_consolidate_after(loop, command):
    pool = consolidating(requirements=[needs(FAMILY, "In", "c7i")])
    pool["spec"]["disruption"]["consolidateAfter"] = "1h"
    loop.start(pool)
    loop.run_fleet(deployment("web", 17, "900m"), pods=17)
    loop.rescale(web=6)
    loop.minute()
    loop.clock.jump(3700)
    loop.box.tick("consolidate")
    _, *replacements = loop.alive()
    assert len(replacements) == 2

    command("pause", "--for", "90s")

    loop.minutes_until(lambda: all(machine.ended_at for machine in replacements), most=6)


def test_a_small_saving_that_fails_on_the_real_replacements_is_not_tried_again_until_the_pods_change(loop):
    loop.start(consolidating(), types=("c7i.large", "m7i.xlarge"))
    apps = {"large": (1, "900m"), "medium": (2, "620m"), "small": (1, "300m")}
    workloads = [deployment(name, count, cpu, "128Mi") for name, (count, cpu) in apps.items()]
    loop.run_fleet(*workloads, deployment("peak", 1, "100m", "8Gi"), pods=5)
    assert loop.types() == ["m7i.xlarge"]

    def reserve_cpu(machine):  # the pods fit on two such nodes, unless the two of 620m come first
        loop.kube.patch(f"/api/v1/nodes/{machine.hostname}/status", {"status": {"allocatable": {"cpu": "1300m"}}})

    loop.box.kubelets.on_boot = reserve_cpu
    loop.rescale(peak=0)
    loop.minutes_until(lambda: loop.lambdas.logs("Removal called off") and loop.types() == ["m7i.xlarge"])
    assert loop.lambdas.logs("Removal called off")[0]["why"].endswith("might have cost more than the saving")

    loop.clock.jump(48 * 3600)
    loop.minute()
    loop.minute()
    assert (len(loop.launched()), loop.evicted()) == (3, [])

    loop.rescale(medium=0)
    loop.minutes_until(lambda: loop.types() == ["c7i.large"])


def test_a_consolidation_that_has_evicted_is_finished_though_its_node_budget_closes(oversized):
    loop = oversized
    loop.box.tick("consolidate")
    loop.apply(pod_budget("web", maxUnavailable=1))
    closed = consolidating(requirements=[needs(FAMILY, "In", "c7i")], budgets=["0"])
    loop.on_call(EVICTION, lambda _: loop.redeploy(closed), answered=True)

    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())

    assert loop.types() == ["c7i.large", "c7i.xlarge"]
    assert loop.lambdas.logs("Removal called off") == []


def test_a_pod_that_takes_the_room_in_mid_drain_gets_a_small_node_and_the_large_one_still_goes(oversized):
    loop = oversized
    loop.box.tick("consolidate")
    loop.apply(pod_budget("web", maxUnavailable=1))
    loop.on_call(EVICTION, lambda _: loop.apply(deployment("late", 1, "900m")), answered=True)

    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())

    assert loop.old.ended_at is not None
    assert len(loop.running()) == 7
    assert "c7i.4xlarge" not in loop.types()


def test_a_protected_pod_gets_its_new_node_shortly_before_it_has_to_leave(loop):
    loop.start(node_pool(template={"terminationGracePeriod": "4h"}))
    loop.run_fleet(deployment("train", 1, "1500m", annotations={PROTECTION: "true"}), pods=1)
    loop.redeploy(node_pool(labels={"team": "b"}, template={"terminationGracePeriod": "4h"}))

    for _ in range(3):
        loop.minute()
    assert (loop.reasons(), len(loop.launched())) == (["Drifted"], 1)

    loop.clock.jump(4 * 3600 - 660)
    loop.minute()
    assert len(loop.alive()) == 2
    assert [pod["spec"]["nodeName"] for pod in loop.running()] == [loop.launched()[0].hostname]
    loop.minutes_until(lambda: len(loop.alive()) == 1 and loop.running())
    assert len(loop.launched()) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_fleet_of_deployments_at_rest_costs_less_than_before_its_consolidation(loop, seed):
    draw = random.Random(seed)
    loop.start(consolidating())
    invariants = Invariants(loop, "100%")
    replicas = {f"app{index}": draw.randint(6, 10) for index in range(5)}
    apps = [
        deployment(name, count, draw.choice(["250m", "500m", "900m", "1500m"]), draw.choice(["256Mi", "1Gi", "3Gi"]))
        for name, count in replicas.items()
    ]
    loop.submit(*apps, pending=sum(replicas.values()))
    loop.minutes_until(loop.is_at_rest)
    loop.rescale(**{name: count // 3 for name, count in replicas.items()})
    before = hourly_cost(loop)

    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())

    assert hourly_cost(loop) < before
    assert len(loop.running()) == sum(count // 3 for count in replicas.values())
    invariants.check()
