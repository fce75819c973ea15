"""With steered scale-in, the real ReplicaSet controller empties the newest node."""

import time
from collections import Counter

import pytest

from joiner.kube import namespace_rbac
from joiner.model.k8s.labels import DELETION_COST
from joiner.planning import deletion_costs
from tests.documents import cluster, consolidating, deployment, needs

POOL = consolidating(requirements=[needs("node.kubernetes.io/instance-type", "In", "c7i.xlarge")])
STEERED = cluster(steerScaleIn={"namespaces": ["default"]})


@pytest.fixture(autouse=True)
def costs_count_seconds(monkeypatch):
    """The API server dates a Node by the real clock, which a test cannot jump."""
    monkeypatch.setattr(deletion_costs, "_SECONDS_PER_UNIT", 1)


def grow_to_three_nodes(loop):
    """Returns the nodes' names, oldest first. Each has four pods."""
    loop.run_fleet(deployment("web", 4, "900m"), pods=4)
    for replicas in (8, 12):
        time.sleep(1)
        loop.rescale(web=replicas)
        loop.minutes_until(lambda replicas=replicas: len(loop.running()) == replicas and loop.is_at_rest())
    loop.minute()
    return [machine.hostname for machine in loop.alive()]


def costs(loop):
    return [pod["metadata"].get("annotations", {}).get(DELETION_COST) for pod in loop.running()]


@pytest.mark.parametrize("is_steered", [True, False])
def test_scale_in_empties_the_newest_node_so_that_it_leaves_without_an_eviction(loop, is_steered):
    loop.start(STEERED if is_steered else cluster(), POOL)
    oldest, older, _ = grow_to_three_nodes(loop)

    for replicas in (10, 8):
        loop.rescale(web=replicas)
        loop.wait(lambda replicas=replicas: len(loop.running()) == replicas)
    loop.minutes_until(lambda: len(loop.alive()) == 2 and len(loop.running()) == 8)

    assert bool(loop.evicted()) != is_steered
    if is_steered:
        loop.rescale(web=2)
        loop.wait(lambda: len(loop.running()) == 2)
        assert Counter(pod["spec"]["nodeName"] for pod in loop.running()) == {oldest: 1, older: 1}


def test_a_users_cost_decides_which_pod_goes(loop):
    loop.start(STEERED, POOL)
    oldest, *_ = grow_to_three_nodes(loop)
    name = next(pod["metadata"]["name"] for pod in loop.running() if pod["spec"]["nodeName"] == oldest)
    loop.kube.patch(f"/api/v1/namespaces/default/pods/{name}", {"metadata": {"annotations": {DELETION_COST: "-5"}}})

    loop.minute()
    assert Counter(costs(loop)) == {"-5": 1, None: 11}
    loop.rescale(web=11)

    loop.wait(lambda: len(loop.running()) == 11)
    assert costs(loop) == [None] * 11


def test_without_the_right_to_patch_pods_joiner_warns_and_goes_on(loop):
    loop.start(STEERED, POOL)
    namespace_rbac.apply(loop.kube.transport, {})

    grow_to_three_nodes(loop)

    assert costs(loop) == [None] * 12
    assert "cannot patch" in loop.lambdas.logs("Deletion cost not written")[-1]["error"]
