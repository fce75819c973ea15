"""What is known of instance types is kept from one plan to the next, but never outlives what it follows from."""

from msgspec.structs import replace

from joiner.planning import planner
from joiner.planning.scheduling.instance_types import type_cache_for
from tests.documents import node_class, node_pool, pod, small_catalog, snapshot_of, types_in


def test_a_later_snapshot_shares_the_cache_only_if_it_has_the_same_catalogue():
    snapshot = snapshot_of(node_pool(), pod("a"))
    cache = type_cache_for(snapshot)

    assert type_cache_for(replace(snapshot, now=snapshot.now + 60, pods=())) is cache
    assert type_cache_for(replace(snapshot, catalog=small_catalog())) is not cache


def test_a_plan_sees_a_change_to_a_node_class_of_the_same_name():
    catalog = small_catalog()
    reserving = node_class(kubelet={"systemReserved": {"cpu": "1"}})

    before = planner.plan(snapshot_of(node_pool(), pod("a", "1500m"), catalog=catalog))
    after = planner.plan(snapshot_of(node_pool(), reserving, pod("a", "1500m"), catalog=catalog))

    assert (types_in(before), types_in(after)) == (["c7i.large"], ["c7i.xlarge"])
