"""A cluster at rest on the real control plane: 100 nodes of Joiner's, and 5,000 pods that fill them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bench import stage
from bench.market import DAEMON_SETS, Market
from joiner.model.k8s.quantities import MIB
from joiner_sandbox.sandbox import Sandbox

NODES, PODS = 100, 5000
_EACH = PODS // NODES - len(DAEMON_SETS)
_MILLICORES, _MEMORY = 330, 1150 * MIB


@contextlib.contextmanager
def cluster(data: Path | None) -> Iterator[Sandbox]:
    with stage.running(Market.of(data)) as box:
        _buy_nodes(box)
        owner = box.kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "owner"}})
        reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]}
        pods = [
            stage.like_a_service(
                stage.pod(f"app-{app}-{index}", _MILLICORES, _MEMORY, nodeName=node.name), f"app-{app}"
            )
            for index, node in enumerate(stage.api(box).nodes())
            for app in range(_EACH)
        ]
        for each in pods:
            each["metadata"]["ownerReferences"] = [reference]  # or Joiner would not think of moving it
        stage.create(box, pods)
        stage.wait(lambda: sum(not pod.unready for pod in stage.api(box).pods()) == PODS, 3)
        box.bus.take()
        yield box


def _buy_nodes(box: Sandbox) -> None:
    """For stand-ins that are each as large as one node's pods, and share a host port."""
    holders = [stage.pod(f"holder-{n}", _EACH * _MILLICORES, _EACH * _MEMORY, hostNetwork=True) for n in range(NODES)]
    for each in holders:
        each["metadata"]["labels"] = {"holder": "yes"}
        each["spec"]["containers"][0]["ports"] = [{"containerPort": 80}]
    stage.create(box, holders)
    stage.wait(lambda: all(pod.unschedulable for pod in stage.api(box).unbound_pods()))

    def step() -> bool:
        box.tick("provision")
        box.kubelets.boot()
        return all(claim.ready_at and not claim.shapes for claim in box.state().claims)

    stage.wait(step)
    box.kube.call("DELETE", "/api/v1/namespaces/default/pods?labelSelector=holder", {"gracePeriodSeconds": 0})
    assert len(box.state().claims) == NODES
