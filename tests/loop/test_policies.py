"""Limits, sleep, spot shares, commitments, headroom and static pools, each from its file in examples/policies."""

import json
from collections import Counter

from joiner.kube import karpenter as kinds
from joiner_sandbox.kube_client import path_of
from tests import karpenter
from tests.documents import (
    FAMILY,
    cluster,
    consolidating,
    deployment,
    example,
    needs,
    node_class,
    node_pool,
    pod_budget,
    pod_term,
    required,
)
from tests.invariants import PROTECTION, Invariants

TUESDAY, HOUR = 86400, 3600
APART = {"affinity": required("podAntiAffinity", pod_term("web"))}


def vcpus(loop):
    found = Counter()
    for machine in loop.alive():
        found[machine.capacity_type] += machine.description["VCpuInfo"]["DefaultVCpus"]
    return found


def policies(command):
    return [each["state"] for each in json.loads(command("status", "-o", "json").stdout)["policies"]]


def stays_still(loop, minutes=3):
    before = len(loop.launched()), loop.reasons()
    for _ in range(minutes):
        loop.clock.jump(600)
        loop.minute()
    return (len(loop.launched()), loop.reasons()) == before


def test_at_the_clusters_dollar_limit_the_higher_priority_is_served_though_its_pool_comes_second(loop, command):
    urgent_pool = node_pool("urgent", template={"taints": [{"key": "urgent", "effect": "NoSchedule"}]})
    loop.start(*example("limits", limits={"hourlyCost": 0.2}), node_pool(weight=50), urgent_pool)
    own = {"tolerations": [{"key": "urgent"}], "nodeSelector": {"karpenter.sh/nodepool": "urgent"}}
    urgent = deployment("urgent", 1, "1500m", priorityClassName="system-cluster-critical", **own)
    loop.submit(deployment("batch", 4, "1500m"), urgent, pending=5)

    loop.minutes_until(lambda: len(loop.running()) == 2)
    loop.minute()

    assert sorted(pod["metadata"]["labels"]["app"] for pod in loop.running()) == ["batch", "urgent"]
    assert sum(machine.price for machine in loop.alive()) <= 0.2
    assert "(LimitReached)" in command("explain", loop.unschedulable()[0]["metadata"]["name"]).stdout
    assert "of $0.2/h" in command("explain", loop.alive()[0].hostname).stdout


def test_the_cluster_sleeps_to_zero_past_budgets_raises_no_alarm_and_wakes_with_no_node(loop, command):
    loop.start(*example("sleep"), consolidating(budgets=["0"]))
    loop.jump_to(TUESDAY + 12 * HOUR)
    loop.run_fleet(deployment("web", 2, **APART), pod_budget("web", minAvailable=1), pods=2)

    loop.jump_to(TUESDAY + 19 * HOUR)  # 20:00 or 21:00 in Berlin
    loop.minute()
    loop.minute()
    assert (len(loop.running()), loop.reasons()) == (1, ["Asleep"] * 2)  # the PodDisruptionBudget has its ten minutes
    loop.clock.jump(540)
    loop.minutes_until(lambda: not loop.kube.nodes())
    loop.jump_to(TUESDAY + 28 * HOUR)
    loop.minute()

    assert (loop.alive(), len(loop.launched())) == ([], 2)
    assert loop.lambdas.metric("UnschedulablePods")[-1] == loop.lambdas.metric("LongestWait")[-1] == 0
    assert (
        "(Asleep): pool default: it sleeps until"
        in command("explain", loop.unschedulable()[0]["metadata"]["name"]).stdout
    )

    loop.jump_to(TUESDAY + 30 * HOUR)
    loop.minutes_until(lambda: len(loop.running()) == 2, most=2)
    assert max(loop.lambdas.metric("LongestWait")[-3:]) < 2 * HOUR


def test_sleep_keeps_to_a_pod_disruption_budget_when_the_pods_can_move_to_a_pool_that_is_awake(loop):
    sleep = [{"from": "0 20 * * *", "until": "0 7 * * *", "pools": ["default"], "drainTimeout": "1m"}]
    loop.start(cluster(sleep=sleep), node_pool(weight=9), node_pool("awake"))
    loop.jump_to(TUESDAY + 12 * HOUR)
    loop.run_fleet(deployment("web", 2), pod_budget("web", minAvailable=2), pods=2)
    before = {pod["metadata"]["uid"] for pod in loop.running()}

    loop.jump_to(TUESDAY + 21 * HOUR)
    for _ in range(5):
        loop.minute()

    assert loop.reasons() == ["Asleep"]
    assert {pod["metadata"]["uid"] for pod in loop.running()} == before


def test_a_protected_pod_keeps_its_node_awake_and_a_pause_wakes_the_rest(loop, command):
    loop.start(*example("sleep"))
    loop.jump_to(TUESDAY + 12 * HOUR)
    ledger = deployment("ledger", 1, "1500m", annotations={PROTECTION: "true"})
    loop.run_fleet(ledger, pods=1)
    loop.submit(deployment("web", 1, "1500m"), pending=1)
    loop.minutes_until(lambda: len(loop.running()) == 2 and loop.claims_settled())
    loop.jump_to(TUESDAY + 22 * HOUR)

    loop.minutes_until(lambda: len(loop.alive()) == 1)
    loop.clock.jump(HOUR)
    loop.minute()
    assert "pool default is asleep, but default/ledger" in command("explain", loop.alive()[0].hostname).stdout

    command("pause", "--for", "1h")
    loop.minutes_until(lambda: len(loop.running()) == 2, most=2)
    assert policies(command) == ["awake for a pause"]


def test_the_spot_share_is_kept_and_is_restored_after_a_fallback_either_way(loop, command):
    loop.start(*example("spot-share"))
    invariants, sold_out = Invariants(loop, "10%"), ["spot"]
    loop.fleets.sold_out = lambda kind, zone, capacity_type: capacity_type in sold_out
    loop.run_fleet(deployment("web", 4, "1500m", **APART), pods=4)
    loop.minute()
    assert vcpus(loop) == {"on-demand": 8}

    sold_out.clear()
    loop.clock.jump(600)
    loop.minutes_until(lambda: vcpus(loop) == {"on-demand": 4, "spot": 4} and loop.is_at_rest())
    assert stays_still(loop)
    assert policies(command) == ["4 of 8 vCPUs are spot, and up to 4 may be"]

    sold_out.append("on-demand")
    loop.rescale(web=6)
    loop.minutes_until(lambda: len(loop.running()) == 6)
    assert vcpus(loop) == {"on-demand": 4, "spot": 8}
    loop.rescale(web=7)
    loop.minutes_until(lambda: len(loop.running()) == 7)
    sold_out.clear()
    loop.clock.jump(3600)
    loop.minutes_until(lambda: vcpus(loop) == {"on-demand": 6, "spot": 8} and loop.is_at_rest())

    invariants.check()
    assert set(loop.reasons()) == {"SpotShare"}


def test_reserved_instances_are_used_up_to_their_count_and_left_when_they_expire(loop, command):
    loop.start(*example("commitments"), consolidating())

    loop.run_fleet(deployment("web", 3, "1500m", **APART), pods=3)

    assert loop.types() == ["c7i.large", "m7i.xlarge", "m7i.xlarge"]
    assert {each["OnDemandOptions"]["AllocationStrategy"] for each in loop.fleets.requests} == {"prioritized"}
    assert stays_still(loop)
    assert "m7i.xlarge is 100% used, of 2 nodes" in policies(command)

    expired = [{"instanceType": "m7i.xlarge", "count": 2, "expires": "2020-01-01"}]
    loop.redeploy(*example("commitments", commitments=expired), consolidating())
    loop.minutes_until(lambda: loop.types() == ["c7i.large"] * 3)


def test_headroom_is_launched_on_schedule_refilled_as_it_is_used_and_given_up_afterwards(loop, command):
    loop.start(*example("headroom"), consolidating(requirements=[needs(FAMILY, "In", "m7i")]))
    loop.jump_to(TUESDAY + 15 * HOUR)

    loop.minute()
    assert stays_still(loop, 2)
    first = loop.alive()[0]
    assert "(Headroom)" in command("explain", first.hostname).stdout
    assert "web keeps no room, as there is no Deployment web in namespace default to read" in policies(command)

    loop.apply(deployment("web", 4, "1", "2Gi"))
    loop.await_scheduler()
    assert len(loop.running()) == 4  # with no pass in between
    loop.minute()
    loop.rescale(web=9)  # four for the pool's headroom, and one for the buffer's
    assert len(loop.running()) == 9

    loop.rescale(web=0)
    loop.jump_to(TUESDAY + 23 * HOUR + 60)
    loop.minutes_until(lambda: not loop.alive())
    assert (loop.events("FailedScheduling"), loop.events("Nominated")) == ([], [])


def test_a_static_pool_keeps_its_number_through_drift_and_follows_kubectl_scale(loop, command):
    (pool,) = example("static-pool")
    loop.start(cluster(livePools={"enabled": True}), node_pool(limits={"nodes": 0}))
    karpenter.await_definitions(loop, kinds.NODE_POOLS, kinds.NODE_CLASSES)
    loop.apply(pool)
    invariants = Invariants(loop, "10%", node_limit=3)

    loop.minute()
    assert loop.types() == ["m7i.large"] * 3
    loop.apply(deployment("web", 1))
    loop.await_scheduler()
    assert stays_still(loop, 1)
    home = loop.running()[0]["spec"]["nodeName"]
    assert "(Static)" in command("explain", home).stdout

    loop.kube.patch(f"{path_of(pool)}/scale", {"spec": {"replicas": 1}})
    loop.minutes_until(lambda: len(loop.alive()) == 1 and loop.is_at_rest())
    assert ([each.hostname for each in loop.alive()], loop.evicted()) == ([home], [])

    loop.redeploy(cluster(livePools={"enabled": True}), node_pool(limits={"nodes": 0}), node_class(tags={"new": "1"}))
    loop.minutes_until(lambda: [each.hostname == home for each in loop.alive()] == [False] and loop.running())
    invariants.check()
    assert loop.reasons() == ["ScaledIn", "ScaledIn", "Drifted"]
