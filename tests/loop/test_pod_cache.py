"""Passes that read only the pods that have changed, and the removals that may not."""

import random
import threading

import pytest

from joiner.kube import pod_cache
from joiner.kube.api import KubeApi
from joiner.kube.transport import KubeError
from tests.documents import deployment, node_pool, pod

FULL_LIST = "GET /api/v1/pods?limit"
WATCH = "WATCH /api/v1/pods?"
PODS = "/api/v1/namespaces/default/pods"


@pytest.fixture(autouse=True)
def every_cluster_is_large(monkeypatch):
    monkeypatch.setattr(pod_cache, "MIN_PODS", 0)


def count(calls, prefix):
    return sum(name.startswith(prefix) for name in calls)


class SilentWatches:
    """A transport to an API server that has fallen behind: its watches open, and then send nothing."""

    def __init__(self, transport):
        self.request = transport.request
        self._closed = threading.Event()

    def stream(self, path):
        return self

    def __iter__(self):
        self._closed.wait()
        return iter(())

    def close(self):
        self._closed.set()


def test_an_idle_minute_lists_no_pods_and_scans_the_table_once_in_each_function(loop):
    loop.start()
    loop.run_fleet(deployment("web", 3), pods=3)
    for _ in range(2):
        loop.minute()

    with loop.recording() as calls:
        loop.box.tick("provision", "consolidate")

    assert (count(calls, FULL_LIST), count(calls, WATCH), count(calls, "dynamodb.Scan")) == (0, 2, 2)


def test_a_pending_pod_gets_a_node_without_a_list_of_all_pods(loop):
    loop.start()
    loop.run_fleet(deployment("web", 3), pods=3)
    loop.clock.jump(120)
    loop.submit(pod("large", "7"), pending=1)

    with loop.recording() as calls:
        loop.box.tick("provision")

    assert (count(calls, FULL_LIST), count(calls, "ec2.CreateFleet"), count(calls, "dynamodb.Scan")) == (0, 1, 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_cache_agrees_with_a_list_after_any_changes(loop, seed):
    loop.start()
    loop.run_fleet(deployment("web", 2, "100m"), pods=2)
    kube, cache, draw = KubeApi(loop.kube.transport), pod_cache.PodCache(), random.Random(seed)
    cache.list_all(kube)

    for round_number in range(4):
        for _ in range(8):
            name = f"p{draw.randrange(5)}"
            action = draw.choice(["create", "create", "label", "delete"])
            if action == "create":
                loop.kube.unless_gone("POST", PODS, pod(name, draw.choice(["10m", "500"])))
            elif action == "label":
                loop.kube.unless_gone("PATCH", f"{PODS}/{name}", {"metadata": {"labels": {"round": str(round_number)}}})
            else:
                loop.kube.unless_gone("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        loop.await_scheduler()
        loop.apply(pod(f"last-{round_number}", "500"))  # an unbound pod, so every earlier change must be seen
        loop.await_scheduler()

        assert cache.catch_up(loop.kube.transport, lambda: None) == kube.pods()


def test_a_watch_that_has_not_caught_up_with_the_unbound_pods_is_not_believed(loop):
    loop.start()
    loop.submit(pod("first"), pending=1)
    cache = pod_cache.PodCache()
    cache.list_all(KubeApi(loop.kube.transport))
    loop.submit(pod("second"), pending=2)

    with pytest.raises(KubeError, match="lags behind"):
        cache.catch_up(SilentWatches(loop.kube.transport), lambda: None)
    assert cache.catch_up(loop.kube.transport, lambda: None) is None


def test_a_watch_that_fails_is_followed_by_a_list(loop):
    loop.start()
    loop.run_fleet(deployment("web", 3), pods=3)
    loop.clock.jump(120)
    loop.submit(pod("large", "7"), pending=1)
    loop.time_out(WATCH)

    with loop.recording() as calls:
        loop.box.tick("provision")

    assert (count(calls, FULL_LIST), count(calls, "ec2.CreateFleet")) == (1, 1)


def test_a_node_that_is_empty_only_in_the_cache_is_not_disrupted(loop, monkeypatch):
    loop.start(node_pool(disruption={"consolidationPolicy": "WhenEmpty", "consolidateAfter": "30s"}))
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.submit(deployment("too-large", 1, "500"), pending=1)  # so that the cache is never empty
    loop.empty("web")
    (node,) = loop.kube.nodes()
    loop.apply(pod("newcomer", nodeName=node["metadata"]["name"]))
    catch_up = pod_cache.PodCache.catch_up
    monkeypatch.setattr(
        pod_cache.PodCache, "catch_up", lambda cache, transport, alive: catch_up(cache, SilentWatches(transport), alive)
    )

    with loop.recording() as calls:
        loop.box.tick("consolidate")

    assert count(calls, FULL_LIST) == 1
    assert (loop.reasons(), loop.tainted()) == ([], [])
