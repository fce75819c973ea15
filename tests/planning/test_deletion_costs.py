"""Which deletion cost each pod gets, where scale-in is steered."""

import pytest
from msgspec.structs import replace

from joiner.model.records.pauses import EVERY_POOL
from joiner.planning import deletion_costs
from tests.documents import NOW, cluster, consolidating, deployment, node, snapshot_of, spread

STEERED = cluster(steerScaleIn={"namespaces": ["default"]})
NODES = ("oldest", "older", "newer", "newest")


def two_on_each_node(settings=STEERED, **spec):
    snapshot = snapshot_of(settings, consolidating(), *map(node, NODES), deployment("web", 8, "100m", **spec))
    nodes = tuple(replace(each, created_at=NOW - 3600 * (4 - NODES.index(each.name))) for each in snapshot.nodes)
    pods = [
        replace(pod, node=NODES[index // 2], unschedulable=False, owner_kind="ReplicaSet")
        for index, pod in enumerate(snapshot.pods)
    ]
    return replace(snapshot, nodes=nodes, pods=tuple(pods))


def with_changes_made(snapshot):
    costs = {pod.key: cost for pod, cost in deletion_costs.changes(snapshot)}
    pods = tuple(replace(pod, deletion_cost=costs.get(pod.key, pod.deletion_cost)) for pod in snapshot.pods)
    return replace(snapshot, pods=pods)


def test_the_newest_nodes_lose_their_pods_first_and_the_last_two_pods_are_on_two_nodes():
    snapshot = with_changes_made(two_on_each_node())

    in_order = sorted(snapshot.pods, key=lambda pod: pod.deletion_cost)

    assert [pod.node for pod in in_order[:6]] == ["newest", "newest", "newer", "newer", "older", "oldest"]
    assert {(pod.node, pod.deletion_cost) for pod in in_order[6:]} == {("oldest", 0), ("older", 0)}
    assert deletion_costs.changes(replace(snapshot, now=NOW + 86400)) == []


def test_another_pod_is_kept_to_the_last_when_an_old_node_has_lost_its_pods():
    snapshot = with_changes_made(two_on_each_node())

    changes = deletion_costs.changes(replace(snapshot, pods=snapshot.pods[2:]))

    assert [(pod.node, cost) for pod, cost in changes] == [("newer", 0)]


@pytest.mark.parametrize("users_cost", [-100, 100])
def test_a_users_cost_stays_and_joiners_own_are_removed(users_cost):
    snapshot = with_changes_made(two_on_each_node())
    *others, last = snapshot.pods

    snapshot = with_changes_made(replace(snapshot, pods=(*others, replace(last, deletion_cost=users_cost))))

    assert [pod.deletion_cost for pod in snapshot.pods] == [0] * 7 + [users_cost]


@pytest.mark.parametrize(
    "arguments",
    [
        {"settings": cluster()},
        {"settings": cluster(steerScaleIn={"namespaces": ["other"]})},
        {"topologySpreadConstraints": [spread("web")]},
    ],
    ids=["off", "another namespace", "a spread"],
)
def test_nothing_is_annotated(arguments):
    assert deletion_costs.changes(two_on_each_node(**arguments)) == []


def test_a_pause_stops_the_writes():
    snapshot = two_on_each_node()
    pauses = replace(snapshot.state.pauses, scopes={EVERY_POOL: NOW + 60})

    assert deletion_costs.changes(snapshot)
    assert deletion_costs.changes(replace(snapshot, state=replace(snapshot.state, pause_records=(pauses,)))) == []


def test_a_pool_that_joiner_only_observes_is_left_alone():
    assert deletion_costs.changes(replace(two_on_each_node(), unmanaged_pools=("default",))) == []
