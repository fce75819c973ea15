"""A cluster at rest on the real control plane: 100 nodes of Joiner's, and 5,000 pods that fill them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bench import live_sandbox
from bench.bench_pool import DAEMON_SETS, BenchPool
from joiner.model.k8s.quantities import MIB
from joiner_sandbox.sandbox import Sandbox

NODES, PODS = 100, 5000
_EACH = PODS // NODES - len(DAEMON_SETS)
_MILLICORES, _MEMORY = 330, 1150 * MIB


@contextlib.contextmanager
def cluster(data: Path | None) -> Iterator[Sandbox]:
    with live_sandbox.running(BenchPool.of(data)) as box:
        _launch_nodes(box)
        owner = box.kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "owner"}})
        reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]}
        reference["controller"] = True
        pods = [
            live_sandbox.like_a_service(
                live_sandbox.pod(f"app-{app}-{index}", _MILLICORES, _MEMORY, nodeName=node.name), f"app-{app}"
            )
            for index, node in enumerate(live_sandbox.api(box).nodes())
            for app in range(_EACH)
        ]
        for each in pods:
            each["metadata"]["ownerReferences"] = [reference]  # or Joiner would not think of moving it
        live_sandbox.create(box, pods)
        live_sandbox.wait(lambda: sum(not pod.unready for pod in live_sandbox.api(box).pods()) == PODS, 3)
        box.bus.take()
        yield box


def _launch_nodes(box: Sandbox) -> None:
    """Has Joiner launch the nodes, for stand-in pods that are each as large as a node's pods and share a host port."""
    holders = [
        live_sandbox.pod(f"holder-{n}", _EACH * _MILLICORES, _EACH * _MEMORY, hostNetwork=True) for n in range(NODES)
    ]
    for each in holders:
        each["metadata"]["labels"] = {"holder": "yes"}
        each["spec"]["containers"][0]["ports"] = [{"containerPort": 80}]
    live_sandbox.create(box, holders)
    live_sandbox.wait(lambda: all(pod.unschedulable for pod in live_sandbox.api(box).unbound_pods()))

    def step() -> bool:
        box.tick("provision")
        box.kubelets.boot()
        return all(claim.ready_at and not claim.shapes for claim in box.state().claims)

    live_sandbox.wait(step)
    box.kube.call("DELETE", "/api/v1/namespaces/default/pods?labelSelector=holder", {"gracePeriodSeconds": 0})
    assert len(box.state().claims) == NODES
