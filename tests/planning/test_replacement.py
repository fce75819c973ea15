"""Drift, expiry and removed pools, as the planner sees them."""

import pytest
from msgspec.structs import replace

from joiner.model.config.fingerprints import fingerprint
from joiner.planning import planner
from tests.documents import (
    FAMILY,
    NOW,
    ZONE,
    ZONES,
    cluster,
    needs,
    node,
    node_class,
    node_pool,
    plan_of,
    pod,
    pod_budget,
    read,
    snapshot_of,
)

APP = pod("app", "3", nodeName="old", metadata={"labels": {"app": "web"}})
PROTECTED = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}
EXPIRING = {"expireAfter": "1h"}
TAINTS = [{"key": "a", "effect": "PreferNoSchedule"}, {"key": "b", "effect": "PreferNoSchedule"}]


def fingerprint_of(*documents):
    config = read(*documents).config
    return fingerprint(config.pools[0], config.classes[config.pools[0].node_class])


def built_from(*documents):
    return node("old", metadata={"annotations": {"joiner.dev/fingerprint": fingerprint_of(*documents)}})


def outcome(plan):
    return [each.reason for each in plan.remove] + [each.code for each in plan.blocked]


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ([node_pool(labels={"team": "a"})], "labels"),
        ([node_pool(template={"taints": TAINTS})], "taints"),
        ([node_pool(template={"startupTaints": TAINTS})], "startupTaints"),
        ([node_pool(node_class="new"), node_class("new")], "nodeClassRef"),
        ([node_pool(), node_class(tags={"cost": "x"})], "tags"),
        ([node_pool(), node_class(userData="#!/bin/sh\ntrue")], "userData"),
        ([node_pool(), node_class(kubelet={"maxPods": 40})], "kubelet"),
        ([node_pool(), node_class(role="Other")], "role"),
        ([node_pool(), node_class(associatePublicIPAddress=False)], "associatePublicIPAddress"),
        ([node_pool(), node_class(amiSelectorTerms=[{"alias": "bottlerocket@latest"}])], "amiFamily"),
        ([node_pool(requirements=[needs(FAMILY, "In", "c7i")])], "instance-family In [c7i]"),
        ([node_pool(requirements=[needs(ZONE, "NotIn", ZONES[0])])], "zone NotIn"),
        ([node_pool(requirements=[needs("team", "In", "a")])], "team In [a]"),
    ],
)
def test_a_change_that_a_running_node_cannot_take_up_drifts_it_and_is_named(changed, named):
    (command,) = plan_of(*changed, built_from(node_pool()), APP).commands

    assert (command.remove[0].reason, len(command.plan.launch)) == ("Drifted", 1)
    assert named in command.remove[0].detail


@pytest.mark.parametrize(
    "changed",
    [
        node_pool(weight=5, limits={"cpu": 1}, disruption={"consolidateAfter": "1h"}, template={"taints": TAINTS}),
        node_pool(requirements=[needs(FAMILY, "In", "m7i", "m7g")], template={"taints": TAINTS}),
        node_pool(template={"taints": TAINTS[::-1], "expireAfter": "2h", "terminationGracePeriod": "1h"}),
    ],
)
def test_other_changes_drift_nothing(changed):
    assert outcome(plan_of(changed, built_from(node_pool(template={"taints": TAINTS})), APP)) == ["NotEmpty"]


def test_the_fingerprint_of_given_manifests_never_changes():
    """If this fails, an upgrade would replace every node. Raise fingerprints.VERSION instead of editing the digests."""
    pool = node_pool(labels={"team": "a"}, template={"taints": TAINTS[:1], "startupTaints": TAINTS[1:]})
    disk = {"deviceName": "/dev/xvda", "ebs": {"volumeSize": "50Gi", "volumeType": "gp3"}}
    rich = node_class(
        tags={"cost": "x"},
        userData="#!/bin/sh\ntrue",
        kubelet={"maxPods": 40, "registryPullQPS": 9, "systemReserved": {"cpu": "100m"}},
        blockDeviceMappings=[disk],
        detailedMonitoring=True,
        instanceStorePolicy="RAID0",
    )

    assert fingerprint_of(pool, rich) == (
        "1 labels=a13b8de7 taints=a37e28e3 startupTaints=1db32917 nodeClassRef=1080a608 amiFamily=72503823 "
        "role=0ae3f1e2 tags=809e2ca5 kubelet=087b23cc userData=5118decf blockDeviceMappings=1bef64c1 "
        "instanceStorePolicy=49ba8d15 metadataOptions=4207ef4e detailedMonitoring=b5bea41b"
    )


@pytest.mark.parametrize("stored", ["", "0 labels=00000000"])
def test_a_fingerprint_from_another_version_is_not_compared(stored):
    old = node("old", metadata={"annotations": {"joiner.dev/fingerprint": stored}})

    assert outcome(plan_of(node_pool(labels={"team": "a"}), old, APP)) == ["NotEmpty"]


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        ({"read_at": NOW}, "Drifted"),
        ({"read_at": NOW - 7200}, "NotEmpty"),
        ({"read_at": NOW, "problem": "no subnet"}, "NotEmpty"),
    ],
)
def test_a_node_is_judged_only_by_a_whole_reading_of_the_account_that_is_newer_than_it(reading, expected):
    snapshot = snapshot_of(node_pool(), node("old"), APP)
    state = replace(snapshot.state, claims=(replace(snapshot.state.claims[0], image="ami-other"),))
    resolved = {"default": replace(snapshot.resolved["default"], **reading)}

    assert outcome(planner.plan(replace(snapshot, state=state, resolved=resolved))) == [expected]


@pytest.mark.parametrize(
    ("documents", "graceful", "forceful"),
    [
        ([node_pool(template={"expireAfter": "61m"}), node("old"), APP], "NotEmpty", "NotEmpty"),
        ([node_pool(template=EXPIRING), node("old", created=None), APP], "NotEmpty", "NotEmpty"),
        ([node_pool(template=EXPIRING), node("old"), APP], "Expired", "Expired"),
        ([node_pool(template=EXPIRING), node("old", metadata=PROTECTED), APP], "DoNotDisrupt", "Expired"),
        (
            [node_pool(template=EXPIRING), node("old"), pod("app", nodeName="old", metadata=PROTECTED)],
            "DoNotDisrupt",
            "Expired",
        ),
        (
            [node_pool(template=EXPIRING), node("old"), APP, pod_budget("web", minAvailable=1)],
            "PodDisruptionBudget",
            "Expired",
        ),
        (
            [
                node_pool(template=EXPIRING, disruption={"budgets": [{"nodes": "0", "reasons": ["Drifted"]}]}),
                node("old"),
                APP,
            ],
            "Budget",
            "Expired",
        ),
        ([node_pool(template=EXPIRING, limits={"cpu": 2}), node("old"), APP], "NoRoom", "Expired"),
    ],
)
def test_expiry_obeys_the_safeguards_unless_the_cluster_makes_it_forceful(documents, graceful, forceful):
    assert outcome(plan_of(*documents)) == [graceful]
    assert outcome(plan_of(cluster(expiry="forceful"), *documents)) == [forceful]


def test_a_grace_period_overrides_a_pods_protection_but_not_a_nodes():
    pool = node_pool(template=EXPIRING | {"terminationGracePeriod": "1h"})

    assert outcome(plan_of(pool, node("old"), pod("app", nodeName="old", metadata=PROTECTED))) == ["Expired"]
    assert outcome(plan_of(pool, node("old", metadata=PROTECTED), APP)) == ["DoNotDisrupt"]


def test_pods_go_to_a_new_node_and_not_to_one_that_is_due_to_be_replaced_too():
    pool = node_pool(template=EXPIRING, disruption={"budgets": [{"nodes": "1"}]})
    objects = [node("a"), node("b"), pod("x", nodeName="a"), pod("y", nodeName="b")]

    plan = plan_of(pool, *objects)

    assert (len(plan.commands[0].plan.launch), plan.commands[0].plan.place) == (1, ())
    assert plan.blocked[0].reason.startswith(
        "it expired at 2027-01-15T08:00:00Z, but the budgets of pool default allow 1"
    )


def test_a_node_that_cannot_be_replaced_does_not_use_up_the_budget():
    pool = node_pool(template=EXPIRING, disruption={"budgets": [{"nodes": "1"}]})
    objects = [node("a"), node("b"), pod("x", nodeName="a", nodeSelector={"only": "here"}), pod("y", nodeName="b")]

    assert outcome(plan_of(pool, *objects)) == ["Expired", "NoRoom"]


def test_a_removed_pools_nodes_go_a_tenth_at_a_time():
    objects = [node(f"n{index}", pool="removed") for index in range(20)]

    assert outcome(plan_of(node_pool(), *objects)) == ["PoolRemoved"] * 2 + ["Budget"] * 18


@pytest.mark.parametrize(("zone", "removed"), [("UTC", 1), ("America/Los_Angeles", 0), ("Asia/Tokyo", 1)])
def test_a_window_is_read_in_the_clusters_time_zone(zone, removed):
    nightly = node_pool(disruption={"budgets": [{"nodes": "0", "schedule": "0 22 * * thu", "duration": "4h"}]})

    assert len(plan_of(cluster(timeZone=zone), nightly, node("idle")).remove) == removed


def test_consolidate_after_counts_as_unset_only_where_it_was_left_out_and_conversion_keeps_that():
    def without(*path):
        pool = node_pool()
        holder = pool["spec"]["disruption"] if len(path) > 1 else pool["spec"]
        del holder[path[-1]]
        return pool

    old = {"apiVersion": "karpenter.sh/v1alpha5", "kind": "Provisioner", "metadata": {"name": "default"}}
    unset = [
        without("disruption"),
        without("disruption", "consolidateAfter"),
        old | {"spec": {"consolidation": {"enabled": True}}},
    ]
    explicit = [node_pool(disruption={"consolidateAfter": "0s"}), old | {"spec": {"ttlSecondsAfterEmpty": 0}}]

    for pool in unset + explicit:
        first = read(pool)
        assert first.config.pools[0].is_adaptive == read(*first.as_v1).config.pools[0].is_adaptive == (pool in unset)
    assert "consolidateAfter: is required here, and is read as unset" in str(next(iter(read(unset[1]).findings)))


def test_an_empty_node_is_not_removed_only_for_the_like_of_it_to_be_launched():
    fresh = node("fresh", "c7i.xlarge", created="2027-01-15T07:50:00Z")

    plan = plan_of(node_pool(template=EXPIRING), node("old"), APP, fresh)

    assert (outcome(plan), plan.commands[0].plan.launch) == (["Expired", "Nominated"], ())
