"""Rule 13: whatever one object holds, the other pods get their nodes."""

import json
import re
from unittest import mock

import pytest
from msgspec.structs import replace

from joiner.kube import decode, wire
from joiner.kube.parsing import parse_page
from joiner.model.clock import rfc3339
from joiner.model.k8s.quantities import MAX_AMOUNT, parse_duration, parse_thousandths, saturated_thousandths
from joiner.model.plan import Placement
from joiner.model.scenario import scenario_of
from joiner.planning import planner
from joiner.planning.planner import without_faults
from joiner.planning.scheduling import scheduler
from joiner.planning.validation.launches import validate_launches
from tests.documents import (
    HOSTNAME,
    ZONE,
    ZONES,
    consolidating,
    container,
    daemon_set,
    deployment,
    needs,
    node,
    node_pool,
    plan_of,
    pod,
    pod_budget,
    pod_term,
    preferred,
    required,
    snapshot_of,
    spread,
)
from tests.odd_objects import TEAM, UNSCHEDULABLE, YEAR_ZERO, listed

OWNED = {"ownerReferences": [{"kind": "ReplicaSet", "name": "owner", "controller": True}]}


def launched_for(plan):
    return {each.name for new in plan.launch for each in new.pods}


@pytest.mark.parametrize("text", ["0", "1n", "100u", "1.5", ".5Ki", "5.", "+2Gi", "129e6", "1E-3", "3T", "0.0001m"])
def test_an_ordinary_quantity_reads_the_same_either_way(text):
    assert saturated_thousandths(text) == parse_thousandths(text)


@pytest.mark.parametrize(
    ("text", "thousandths"),
    [
        ("7e300", MAX_AMOUNT * 1000),
        ("9" * 5000, MAX_AMOUNT * 1000),
        ("1e" + "9" * 5000, MAX_AMOUNT * 1000),
        ("1e-" + "9" * 5000, 1),
        ("0e999", 0),
        ("0" * 5000 + "2", 2000),
        ("1." + "0" * 5000 + "1", 1001),
    ],
    ids=range(7),
)
def test_a_quantity_of_any_length_saturates(text, thousandths):
    assert saturated_thousandths(text) == thousandths


def test_durations_and_times_saturate():
    assert parse_duration("9" * 400 + "h") == parse_duration("2600000h")
    assert (rfc3339(float("inf")), rfc3339(-1e15)) == ("9999-12-31T23:59:59Z", "1970-01-01T00:00:00Z")


def test_containers_that_add_up_past_64_bits_are_just_too_large():
    huge = pod("huge", containers=[container("1", "7Ei", name=name) for name in "abc"])

    plan = plan_of(node_pool(), huge, pod("web"))

    assert (launched_for(plan), [each.code for each in plan.unschedulable]) == ({"web"}, ["TooLarge"])


def test_a_percentage_may_have_any_number_of_zeros():
    snapshot = snapshot_of(
        node_pool(), node("n"), deployment("web", 4, nodeName="n"), pod_budget("web", maxUnavailable="0" * 5000 + "50%")
    )

    assert snapshot.pod_budgets[0].allowed == 2


def test_an_unreadable_pod_keeps_its_node_and_its_room_and_gets_no_new_node():
    pods = listed(
        wire.Pod,
        pod("bound", "3", metadata=OWNED, nodeName="n", status={"startTime": YEAR_ZERO}),
        pod("odd", "2", status=UNSCHEDULABLE | {"startTime": YEAR_ZERO}),
        pod("twin", "2", status=UNSCHEDULABLE),
    )

    plan = planner.plan(replace(snapshot_of(consolidating(), node("n")), pods=tuple(decode.pods(pods))))

    assert launched_for(plan) == {"twin"}
    assert [(each.pod.name, each.code) for each in plan.unschedulable] == [("odd", "Unsupported")]
    assert [each.code for each in plan.blocked] == ["DoNotDisrupt"]


def test_an_unreadable_node_is_protected_and_keeps_what_can_be_read():
    status = {"allocatable": {"cpu": "many"}, "conditions": [{"type": "Ready", "status": "True"}]}

    odd, plain = map(decode.node, listed(wire.Node, node("odd", status=status), node("plain")))

    assert (odd.ready, odd.labels[HOSTNAME], bool(odd.protected_by)) == (True, "odd", True)
    assert "status.allocatable" in odd.unreadable
    assert (plain.unreadable, plain.protected_by) == ("", "")


def test_a_budget_with_an_unreadable_selector_holds_its_whole_namespace():
    budget = pod_budget("web", selector={"matchExpressions": [needs("app", "Resembles", "web")]})

    (source,) = listed(wire.PodDisruptionBudget, budget | {"status": {"disruptionsAllowed": 5}})

    (other,) = decode.pods(listed(wire.Pod, pod("other")))
    assert (decode.pod_budget(source).covers(other), decode.pod_budget(source).allowed) == (True, 0)


def test_an_unreadable_daemon_set_still_takes_the_room_that_can_be_read():
    (source,) = listed(wire.Workload, daemon_set("agent", "300m", hostNetwork="sometimes"))

    agent = decode.daemon_set(source)

    assert (agent.shape.requests["cpu"], "hostNetwork" in agent.unreadable) == (300, True)


@pytest.mark.parametrize("depth", [40, 2000, 9990])
def test_a_field_may_be_nested_as_deeply_as_the_api_server_allows(depth):
    brackets = {"annotations": {"karpenter.sh/do-not-disrupt": '\\"' + "[{" * 100}}
    page = {"metadata": {}, "items": [pod("deep", "2", metadata=brackets | {"managedFields": "DEEP"}), pod("plain")]}
    body = json.dumps(page).replace('"DEEP"', '{"f:a":' * depth + '["}"]' + "}" * depth)

    assert parse_page(body.encode(), wire.Pod).items == listed(wire.Pod, *page["items"])


@pytest.mark.parametrize("field", ["kind", "name"])
@pytest.mark.parametrize("text", ["n" * 100_000, "\0" * 250, "../../nodes?x"], ids=["long", "escaped", "path"])
def test_an_owner_of_any_kind_and_name_gives_a_short_workload_of_its_own(field, text):
    owners = [OWNED["ownerReferences"][0] | {field: text + end} for end in "aab"]

    pods = decode.pods(listed(wire.Pod, *(pod("a", metadata={"ownerReferences": [owner]}) for owner in owners)))

    assert pods[0].workload == pods[1].workload != pods[2].workload
    assert re.fullmatch(r"default/\w{1,32}/\w{1,32}", pods[0].workload)


def test_a_pod_whose_owner_is_of_the_kind_headroom_keeps_its_budget():
    metadata = {"labels": {"app": "web"}, "ownerReferences": [{"kind": "Headroom", "name": "x", "controller": True}]}
    guarded = (pod("a", metadata=metadata, nodeName="n"), pod_budget("web", maxUnavailable=0))

    plan = plan_of(consolidating(), node("n", "m7i.4xlarge"), *guarded)

    assert [each.code for each in plan.blocked] == ["PodDisruptionBudget"]


def test_a_provider_id_of_any_length_gives_an_id_that_a_record_can_have():
    nodes = [node("n", spec={"providerID": f"aws:///{ZONES[0]}/{name}"}) for name in ("i-0a", "i" * 3000)]

    plain, odd = map(decode.node, listed(wire.Node, *nodes))

    assert (plain.instance_id, len(odd.instance_id)) == ("i-0a", 32)


def test_a_preferred_value_that_is_no_label_value_is_passed_over():
    wish = preferred("nodeAffinity", {"matchExpressions": [needs(TEAM, "In", "red --v=9", "red")]})

    (new,) = plan_of(node_pool(requirements=[needs(TEAM, "Exists")]), pod("a", affinity=wish)).launch

    assert new.chosen_labels[TEAM] == "red"


@pytest.mark.parametrize("flag", [{}, {"controller": False}])
def test_an_owner_that_is_no_controller_would_not_replace_the_pod(flag):
    metadata = {"uid": "1", "ownerReferences": [{"kind": "Secret", "name": "token"} | flag]}

    plan = plan_of(consolidating(), node("n", "m7i.4xlarge"), pod("a", metadata=metadata, nodeName="n"))

    assert [each.code for each in plan.blocked] == ["NoController"]


@pytest.mark.parametrize(
    ("asked", "allocated", "running", "reason", "counted"),
    [
        ("1", "1", "3", "", 3000),
        ("1", "3", "2", "", 3000),
        ("3", "1", "1", "Deferred", 3000),
        ("300", "1", "1", "Infeasible", 1000),
    ],
)
def test_a_resize_counts_as_the_scheduler_counts_it(asked, allocated, running, reason, counted):
    granted = {"name": "app", "allocatedResources": {"cpu": allocated}, "resources": {"requests": {"cpu": running}}}
    conditions = [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else []
    resizing = pod("b", asked, status={"containerStatuses": [granted], "conditions": conditions})

    _, decoded = decode.pods(listed(wire.Pod, pod("a", asked), resizing))

    assert decoded.shape.requests["cpu"] == counted


def test_a_plan_that_is_out_of_time_makes_one_last_attempt():
    apps = [
        deployment(
            name, 6, "1", topologySpreadConstraints=[spread(name)], affinity=required("podAntiAffinity", pod_term(name))
        )
        for name in (f"app-{number}" for number in range(30))
    ]
    snapshot = snapshot_of(node_pool(limits={"cpu": 70}), *apps)

    with mock.patch.object(scheduler, "_attempt", wraps=scheduler._attempt) as attempt:
        plan = planner.plan_launches(snapshot, is_expired=lambda: True)

    assert (attempt.call_count, plan.cut_short, bool(plan.launch)) == (2, True, True)


@pytest.fixture(scope="module")
def scenario():
    pinned = pod("pinned", "100m", nodeSelector={ZONE: ZONES[1]})
    pods = (pod("small", "100m"), pinned, pod("huge", "900"))
    return scenario_of(snapshot_of(node_pool(limits={"cpu": 3}), *pods))


def damaged(plan, fault):
    (new,), (huge,) = plan.launch, plan.unschedulable
    small, pinned = sorted(new.pods, key=lambda each: each.name, reverse=True)
    elsewhere = tuple(replace(offering, zone=ZONES[0]) for offering in new.offerings)
    changes = {
        "over-full": {"launch": (replace(new, pods=(*new.pods, huge.pod)),), "unschedulable": ()},
        "wrong zone": {"launch": (replace(new, offerings=elsewhere),)},
        "missing": {"launch": (replace(new, pods=(small,)),)},
        "twice": {"launch": (new, replace(new, pods=(pinned,)))},
        "over a limit": {"launch": (replace(new, pods=(small,)), replace(new, pods=(pinned,)))},
        "no such pool": {"launch": (replace(new, pods=(small,)), replace(new, pool="other", pods=(pinned,)))},
        "no such node": {"launch": (replace(new, pods=(small,)),), "place": (Placement("gone", (pinned,)),)},
    }
    return replace(plan, **changes[fault])


@pytest.mark.parametrize(
    "fault", ["over-full", "wrong zone", "missing", "twice", "over a limit", "no such pool", "no such node"]
)
def test_a_failed_validation_drops_only_the_pods_at_fault(scenario, fault):
    plan = without_faults(scenario, damaged(planner.plan_launches(scenario.snapshot), fault))

    assert launched_for(validate_launches(scenario, plan)) == {"small", "pinned" if fault == "over-full" else "small"}
    assert "failed validation" in plan.warnings[0]
