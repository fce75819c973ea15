"""Planning for pods that have resource claims."""

import pytest
from msgspec.structs import replace

from joiner.manifests.findings import InvalidInputError
from joiner.model.records.backoffs import BackOff, offering_key, shape_key
from joiner.planning import planner
from joiner.planning.dra import claims, selections
from joiner.planning.nodeclaim import transitions
from tests import batch as b
from tests import documents as d
from tests.batch import claim_template, devices, from_template, memory_at_least
from tests.documents import deployment, node, pod, types_in

HOPPER = b.attribute("architecture", ' == "Hopper"')


def snapshot_of(*documents, pool=None):
    return d.snapshot_of(pool or b.pool(), *documents, catalog=b.catalog())


def plan_of(*documents, pool=None):
    return planner.plan(snapshot_of(*documents, pool=pool))


def claiming(*requests, replicas=1, name="app", **fields):
    return claim_template(name, *requests, **fields), deployment(name, replicas, **from_template(name))


def with_backoff(snapshot, *keys):
    backoff = BackOff(id="x", keys=keys, reason="it is short", until=d.NOW + 60)
    return replace(snapshot, state=replace(snapshot.state, backoffs=(backoff,)))


def after_launching(snapshot, plan):
    planned = [transitions.planned(snapshot, each, f"new-{n}", "", d.NOW) for n, each in enumerate(plan.launch)]
    return replace(snapshot, state=replace(snapshot.state, claims=tuple(planned), backoffs=()))


def running(name, on, device, **spec):
    """A bound pod, and its allocated claim."""
    return b.allocated(b.claim(name), on, device), pod(name, nodeName=on, **b.sharing(name), **spec)


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([devices()], "g4dn.xlarge"),
        ([devices(memory_at_least("20Gi"))], "g5.xlarge"),
        ([devices(memory_at_least("40Gi"))], "g6e.xlarge"),
        ([devices(memory_at_least("40Gi"), count=2)], "g6e.12xlarge"),
        ([devices(memory_at_least("40Gi"), count=5)], "p4d.24xlarge"),
        ([devices(), devices(memory_at_least("20Gi"))], "g5.12xlarge"),
        ([devices(HOPPER)], "p5.48xlarge"),
        ([devices(device_class=b.EFA)], "c5n.9xlarge"),
        ([devices(), devices(device_class=b.EFA, count=4)], "p4d.24xlarge"),
    ],
)
def test_a_claim_buys_the_cheapest_type_that_meets_it(requests, expected):
    assert types_in(plan_of(*claiming(*requests))) == [expected]


def test_every_alternative_that_ec2_may_pick_meets_the_claim():
    spot = d.node_pool(requirements=[d.needs(d.FAMILY, "Exists"), d.needs(d.CAPACITY_TYPE, "In", "spot")])
    (new,) = plan_of(*claiming(devices(memory_at_least("40Gi"))), pool=spot).launch

    assert {each.instance_type.partition(".")[0] for each in new.offerings} <= {"g6e", "p4d", "p5"}


def test_pods_with_different_selectors_do_not_count_on_the_same_gpu():
    workloads = [*claiming(devices(), replicas=5, name="any"), *claiming(devices(HOPPER), replicas=5, name="hopper")]

    assert types_in(plan_of(*workloads, pool=b.pool("p5"))) == ["p5.48xlarge"] * 2


def test_a_pod_that_takes_all_the_gpus_has_its_node_to_itself():
    workloads = [*claiming(devices(allocationMode="All"), name="all"), *claiming(devices(), replicas=2)]

    assert sorted(len(each.pods) for each in plan_of(*workloads, pool=b.pool("p5")).launch) == [1, 2]


def test_a_claim_for_an_efa_has_the_node_launched_with_one():
    assert transitions.needs_efa(plan_of(*claiming(devices(device_class=b.EFA))).launch[0])


@pytest.mark.parametrize(
    ("documents", "code", "words"),
    [
        (
            claiming(devices(count=2), constraints=[{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]),
            "Unsupported",
            "spec.spec.devices.constraints[0].matchAttribute of ResourceClaimTemplate default/app",
        ),
        (claiming(devices(adminAccess=True)), "Unsupported", "requests[0].exactly.adminAccess"),
        (claiming([devices(), devices(capacity={"requests": {}})]), "Unsupported", "firstAvailable[1].capacity"),
        (claiming(devices("true", "1.nothing()")), "Unsupported", "exactly.selectors[1] of ResourceClaimTemplate"),
        (
            [b.device_class("anything", "true"), *claiming(devices(device_class="anything"))],
            "Unsupported",
            "selects devices of 2 drivers",
        ),
        (
            [b.resource_slice("n", b.gpu("a", allowMultipleAllocations=True)), *claiming(devices())],
            "Unsupported",
            "allowMultipleAllocations",
        ),
        (claiming(*[[devices(), devices(count=2)]] * 5), "Unsupported", "combinations of firstAvailable"),
        (claiming(devices(allocationMode="All"), devices()), "Unsupported", "allocationMode: All beside another"),
        (claiming(devices(count=8), devices(device_class=b.EFA, count=32)), "Unsupported", "over 32 devices"),
        (claiming(devices(memory_at_least("40GB"))), "ClaimNotMet", "'40GB' is not a quantity"),
        (claiming(devices("'a'.matches('(')")), "ClaimNotMet", "( is not a regular expression"),
        (claiming(devices(device_class="fpga")), "ClaimNotMet", "there is no DeviceClass fpga"),
        (claiming(devices())[1:], "ClaimNotMet", "there is no ResourceClaimTemplate app in namespace default"),
        (claiming(devices(memory_at_least("1Ti"))), "ClaimNotMet", "exactly.selectors[0] of ResourceClaimTemplate"),
        (claiming(devices(b.attribute("driverVersion", ".major() > 1"))), "ClaimNotMet", "driverVersion"),
        (claiming(devices(count=9)), "TooLarge", "room for 9 matching device(s) of DeviceClass gpu.nvidia.com"),
    ],
)
def test_what_cannot_be_planned_gets_a_reason_and_no_node(documents, code, words):
    plan = plan_of(*documents, deployment("web", 1))

    (entry,) = plan.unschedulable
    assert (entry.code, types_in(plan)) == (code, ["c7i.large"])
    assert words in entry.reason


def test_selectors_that_are_left_when_time_is_up_are_evaluated_in_a_later_pass(monkeypatch):
    monkeypatch.setattr(selections, "_RESULTS", {})
    objects = d.read(b.pool(), *claiming(devices(HOPPER))).objects
    unresolved = replace(snapshot_of(), pods=objects.pods)

    def problem(is_expired):
        return claims.resolve(unresolved, objects.batch.devices, lambda: is_expired).pods[0].claim_problem

    assert "is still to be evaluated" in problem(is_expired=True)
    assert (problem(is_expired=False), problem(is_expired=True)) == ("", "")


def test_a_node_takes_pods_for_its_devices_that_are_neither_allocated_nor_tainted():
    tainted = b.gpu("c", taints=[{"key": "broken", "effect": "NoSchedule"}])
    published = b.resource_slice("big", b.gpu("a"), b.gpu("b"), tainted, b.gpu("d"))
    in_use = [*running("old", "big", "a"), b.allocated(b.claim("of-no-pod"), "big", "b")]

    plan = plan_of(node("big", "g5.12xlarge"), published, *in_use, *claiming(devices(), replicas=2))

    assert ([len(each.pods) for each in plan.place], types_in(plan)) == ([1], ["g4dn.xlarge"])


@pytest.mark.parametrize(
    "slices",
    [
        [b.resource_slice("n", b.gpu("a"), resourceSliceCount=2)],
        [b.resource_slice("n", b.gpu("a"), generation=1), b.resource_slice("n", name="newer", generation=2)],
    ],
)
def test_an_incomplete_or_outdated_pool_offers_nothing(slices):
    assert plan_of(node("n", "g5.xlarge"), *slices, *claiming(devices())).place == ()


def test_what_a_node_has_published_corrects_the_catalogue():
    small = [node("n", "g6e.xlarge"), b.resource_slice("n", b.gpu("a", "30Gi")), *running("old", "n", "a")]

    assert types_in(plan_of(*small, *claiming(devices(memory_at_least("40Gi"))))) == ["p4d.24xlarge"]
    assert types_in(plan_of(*small, *claiming(devices(b.attribute("driverVersion", ".major() > 1"))))) == ["g6e.xlarge"]


def test_partitions_are_expected_only_of_the_pool_that_has_published_them():
    partitions = b.resource_slice("n", *(b.gpu(f"mig-{index}", "5Gi", kind="mig") for index in range(3)))
    mig = b.device_class("mig", b.attribute("type", ' == "mig"'))
    split = b.pool("g5", name="split", weight=10)
    workloads = [*claiming(devices(device_class="mig"), replicas=6, name="small"), *claiming(devices(), name="whole")]
    for workload in workloads[1::2]:
        workload["spec"]["template"]["spec"]["nodeSelector"] = {"node.kubernetes.io/instance-type": "g5.xlarge"}

    plan = plan_of(split, node("n", "g5.xlarge", "split"), partitions, mig, *workloads)

    assert sorted((each.pool, len(each.pods)) for each in plan.launch) == [("default", 1), ("split", 3)]


def test_overlapping_selectors_do_not_overfill_a_node_with_unlike_devices():
    published = b.resource_slice("n", b.gpu("a", "40Gi"), b.gpu("b", "10Gi"), b.gpu("c", "10Gi"))
    workloads = [claiming(devices(memory_at_least(f"{gib}Gi")), name=f"w{gib}") for gib in (5, 20, 30)]

    plan = plan_of(node("n", "g5.12xlarge"), published, *(each for pair in workloads for each in pair))

    assert sum(each.name.startswith(("w20", "w30")) for each in plan.place[0].pods) <= 1


def test_a_pool_that_runs_the_device_plugin_gets_no_pod_with_a_claim():
    plugin = node("n", "g5.xlarge", "plugin", status={"allocatable": {"cpu": 4, "pods": 9, "nvidia.com/gpu": 1}})

    plan = plan_of(b.pool("g5", name="plugin", weight=10), plugin, *claiming(devices()))

    assert [each.pool for each in plan.launch] == ["default"]


def test_a_pool_that_runs_the_dra_driver_gets_no_pod_that_needs_the_device_plugin():
    driver = node("n", "g5.xlarge", "driver", status={"allocatable": {"cpu": 4, "pods": 9}})
    in_use = [driver, b.resource_slice("n", b.gpu("a")), *running("old", "n", "a")]

    plan = plan_of(b.pool("g5", name="driver", weight=10), *in_use, deployment("plugin", 1, extended=b.ONE_GPU))

    assert [each.pool for each in plan.launch] == ["default"]


@pytest.mark.parametrize("is_claim_first", [True, False])
def test_no_gpu_is_counted_for_both_a_claim_and_the_device_plugin(is_claim_first):
    workloads = [claiming(devices()), [deployment("plugin", 1, extended=b.ONE_GPU)]][:: 1 if is_claim_first else -1]
    both = snapshot_of(*workloads[0], *workloads[1])
    first = snapshot_of(*workloads[0])
    (new,) = planner.plan_launches(first).launch
    joining = transitions.started(
        first, transitions.planned(first, new, "new", "", d.NOW), "i-1", "", new.offerings[0], d.NOW
    )

    assert len(planner.plan_launches(both).launch) == 2
    assert len(planner.plan_launches(replace(both, state=replace(both.state, claims=(joining,)))).launch) == 1


def test_a_daemon_set_with_a_claim_gets_a_warning():
    plan = plan_of(*claiming(devices()), d.daemon_set("exporter", **from_template("app")))

    assert plan.warnings == ("DaemonSet default/exporter has spec.resourceClaims, for which new nodes keep no devices",)


def test_a_misspelt_count_is_an_error():
    with pytest.raises(InvalidInputError, match="did you mean count"):
        plan_of(*claiming(devices(cuont=4)))


PREFERS_L40S = [devices(b.attribute("productName", ' == "NVIDIA L40S"')), devices(count=2)]


def test_first_available_buys_the_first_alternative_even_if_a_later_one_is_cheaper():
    assert types_in(plan_of(*claiming([devices(HOPPER), devices()]))) == ["p5.48xlarge"]


@pytest.mark.parametrize("first", [devices(memory_at_least("1Ti")), devices(HOPPER), devices(count=9)])
def test_first_available_passes_over_what_no_pool_has(first):
    assert types_in(plan_of(*claiming([first, devices()]), pool=b.pool("g5"))) == ["g5.xlarge"]


def test_first_available_falls_back_in_a_shortage_and_buys_no_second_node_after_it():
    snapshot = snapshot_of(*claiming(PREFERS_L40S))
    sold_out = [offering_key(name, zone, "on-demand") for name in ("g6e.xlarge", "g6e.12xlarge") for zone in d.ZONES]

    plan = planner.plan_launches(with_backoff(snapshot, *sold_out))

    assert types_in(plan) == ["g4dn.12xlarge"]
    assert planner.plan_launches(after_launching(snapshot, plan)).launch == ()


SHARERS = [b.claim("one"), deployment("app", 3, "2", **b.sharing("one"))]


def test_pods_that_share_a_claim_get_one_node_with_one_gpu_and_room_for_all():
    snapshot = snapshot_of(*SHARERS)

    plan = planner.plan_launches(snapshot)

    assert (types_in(plan), len(plan.launch[0].pods)) == (["g4dn.2xlarge"], 3)
    assert planner.plan_launches(after_launching(snapshot, plan)).launch == ()


def test_pods_that_share_a_claim_heed_the_back_off_of_their_shape():
    snapshot = snapshot_of(*SHARERS)

    plan = planner.plan_launches(with_backoff(snapshot, shape_key("default", snapshot.pods[0].shape)))

    assert (plan.launch, {entry.code for entry in plan.unschedulable}) == ((), {"NodeNotUsed"})


def test_a_pod_whose_claim_is_allocated_on_a_full_node_gets_no_other():
    holder = running("one", "n", "a", cpu="3")

    plan = plan_of(
        node("n", "g5.xlarge"), b.resource_slice("n", b.gpu("a")), *holder, pod("b", "2", **b.sharing("one"))
    )

    assert (plan.launch, plan.unschedulable[0].code) == ((), "ClaimNotMet")
    assert "allocated on n" in plan.unschedulable[0].reason


def test_pods_that_share_a_claim_and_must_be_apart_get_no_node():
    apart = d.required("podAntiAffinity", d.pod_term("app"))

    plan = plan_of(b.claim("one"), deployment("app", 2, affinity=apart, **b.sharing("one")))

    assert (plan.launch, "podAntiAffinity" in plan.unschedulable[0].reason) == ((), True)


def oversized(*pods):
    published = b.resource_slice("big", *map(b.gpu, "abcd"))
    return plan_of(node("big", "g5.12xlarge"), published, *pods, pool=b.pool(make=d.consolidating))


def test_consolidation_moves_a_pod_to_a_cheaper_node_that_meets_its_claim():
    held = b.allocated(b.claim("own", devices(memory_at_least("20Gi"))), "big", "a")

    (command,) = oversized(held, pod("app", nodeName="big", **b.sharing("own"))).commands

    assert types_in(command.plan) == ["g5.xlarge"]


@pytest.mark.parametrize(("max_unavailable", "replacements"), [(2, [["g4dn.2xlarge"]]), (1, [])])
def test_pods_that_share_a_claim_move_together_if_their_budget_lets_all_of_them_go(max_unavailable, replacements):
    labelled = {"labels": {"app": "app"}}
    pods = [pod(name, "3", nodeName="big", metadata=labelled, **b.sharing("one")) for name in "xy"]

    plan = oversized(
        b.allocated(b.claim("one"), "big", "a"), *pods, d.pod_budget("app", maxUnavailable=max_unavailable)
    )

    assert [types_in(command.plan) for command in plan.commands] == replacements
    assert replacements or "must leave together" in plan.blocked[0].reason


def test_pods_that_share_a_claim_are_not_moved_if_the_scheduler_could_part_them():
    pods = [pod(name, "3", nodeName="big", **b.sharing("one")) for name in "xy"]
    kept = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}
    small = [node("small", "g5.xlarge", metadata=kept), b.resource_slice("small", b.gpu("a"))]
    busy = [
        node("busy", "g5.12xlarge", metadata=kept),
        b.resource_slice("busy", *map(b.gpu, "abcd")),
        pod("filler", "41", "160Gi", nodeName="busy"),
    ]

    def destinations(*nodes):
        plan = oversized(b.allocated(b.claim("one"), "big", "a"), *pods, *nodes)
        return [each.node for command in plan.commands for each in command.plan.place]

    assert destinations(*busy) == ["busy"]
    assert destinations(*busy, *small) == []
