"""Which of a plan's pods Joiner binds to a held node, judged by a snapshot that may be newer than the plan."""

import pytest
from msgspec.structs import replace

from joiner.model.clock import rfc3339
from joiner.model.plan import Placement, Plan
from joiner.model.records.disruptions import begin, target_of
from joiner.model.records.reasons import Reason
from joiner.planning.nodeclaim import binding
from tests import documents as d

GANG = {"labels": {"scheduling.x-k8s.io/pod-group": "training"}}


def held(name="new", until=d.NOW + 200, **spec):
    deadline = until if isinstance(until, str) else rfc3339(until)
    return d.node(
        name, metadata={"annotations": {"joiner.dev/held-until": deadline}}, spec={"unschedulable": True} | spec
    )


def snapshot_of(*documents):
    snapshot = d.snapshot_of(d.cluster(placement="bind"), d.node_pool(), *documents)
    return replace(snapshot, pods=tuple(replace(pod, uid=pod.name) for pod in snapshot.pods))


def bound(*documents):
    """Returns the names of the pods that are bound, of a plan that puts every pod called web on the node `new`."""
    snapshot = snapshot_of(*documents)
    plan = Plan(place=(Placement("new", tuple(pod for pod in snapshot.pods if pod.name.startswith("web"))),))
    return [each.pod.name for each in binding.bindings_for(snapshot, plan).in_order]


def test_pods_are_bound_as_far_as_they_fit_beside_a_daemon_set_that_is_still_to_come():
    pods = [d.pod(f"web-{number}", "1") for number in range(3)]

    assert bound(held(), *pods) == ["web-0", "web-1", "web-2"]
    assert bound(held(), d.daemon_set("agent", "1"), *pods) == ["web-0", "web-1"]


@pytest.mark.parametrize(
    "fields",
    [
        {"schedulerName": "volcano"},
        {"metadata": GANG},
        {"workloadRef": {"name": "training", "podGroup": "workers"}},
        {"schedulingGroup": {"podGroupName": "workers"}},
        {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]},
        {"volumes": [{"name": "disk", "awsElasticBlockStore": {"volumeID": "vol-1"}}]},
        {"volumes": d.mounting("data")},
        {"nodeSelector": {"team": "other"}},
        {"affinity": d.required("podAntiAffinity", d.pod_term("db", d.ZONE))},
        {"affinity": d.required("podAffinity", d.pod_term("db"))},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_pod_that_needs_the_scheduler_or_fails_a_filter_is_passed_over(fields):
    neighbour = d.node("old"), d.deployment("db", 1, nodeName="old")
    storage = d.storage_class("gp3"), d.volume_claim("data", "gp3")

    assert bound(held(), *neighbour, *storage, d.pod("web-0", **fields), d.pod("web-1")) == ["web-1"]


@pytest.mark.parametrize(
    "node",
    [held(until=d.NOW + 5), held(unschedulable=False), held(taints=[{"key": "new", "effect": "NoSchedule"}])],
    ids=["about to open", "uncordoned", "tainted"],
)
def test_nothing_is_bound_to_a_node_that_is_not_safely_held_or_takes_no_pod(node):
    assert bound(node, d.pod("web-0")) == []


@pytest.mark.parametrize(("cpu", "expected"), [("1", []), ("100", ["web-0"])])
def test_nothing_is_bound_where_the_scheduler_could_bind_a_pod_that_tolerates_the_cordon(cpu, expected):
    assert bound(held(), d.pod("web-0"), d.pod("anywhere", cpu, tolerations=[{"operator": "Exists"}])) == expected


@pytest.mark.parametrize("until", [d.NOW, d.NOW + 86400, "soon"])
def test_a_hold_is_over_at_its_deadline_or_if_that_makes_no_sense(until):
    snapshot = snapshot_of(held("over", until), held("still-held"))

    assert [node.name for node in binding.nodes_to_open(snapshot)] == ["over"]


def test_a_successor_that_a_spread_keeps_off_its_planned_node_takes_another_held_node():
    """The plan leaves out the pod that still runs on the draining node, in the planned node's zone."""
    elsewhere = held("elsewhere")
    elsewhere["metadata"]["labels"][d.ZONE] = d.ZONES[1]
    spread = {"topologySpreadConstraints": [d.spread("web")]}
    snapshot = snapshot_of(held(), elsewhere, d.node("old"), d.deployment("web", 2, **spread))
    running, successor = replace(snapshot.pods[0], node="old"), snapshot.pods[1]
    (old,) = (claim for claim in snapshot.state.claims if claim.node == "old")
    drain = replace(begin(Reason.DRIFTED, target_of(old, "old"), d.NOW), workloads=(running.workload,))
    snapshot = replace(snapshot, pods=(running, successor), state=replace(snapshot.state, disruptions=(drain,)))

    bindings = binding.bindings_for(snapshot, Plan(place=(Placement("new", (successor,)),)))

    assert bindings.in_order == [(successor, "elsewhere")]
