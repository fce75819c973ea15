"""From a real Karpenter to Joiner and back, by the steps of docs/migrating.md. A broken promise fails the run."""

import subprocess
import sys

from bench import live_sandbox
from bench.race.measures import Phase
from bench.race.rig import TICK_SECONDS, Rig
from bench.race.runs import RaceError
from bench.race.services import PREFIX
from joiner.model.k8s.quantities import MIB
from joiner_sandbox.kubelet.nodes import ready_condition

_NODE_CLAIMS = "/apis/karpenter.sh/v1/nodeclaims"
_HAND_BACK_SECONDS = 1800


def there_and_back(rig: Rig) -> dict[str, Phase]:
    rig.box.deploy(rig.config("shadow"))
    rig.begin(rig.services, by_joiner=False, holds_lease=True)
    first_fleet = rig.first_fleet()
    rig.start_joiner()
    adoption = _adopt(rig)
    _grow(rig)
    return {"first_fleet": first_fleet, "adoption": adoption, "hand_back": _hand_back(rig)}


def _adopt(rig: Rig) -> Phase:
    start, pods = rig.now(), _nodes_by_pod(rig)
    _joiner(rig, "pause", "--all")
    rig.box.deploy(rig.config("active"))
    _joiner(rig, "adopt", status=1)  # it must refuse while Karpenter runs
    _require(rig.box.kube.items(_NODE_CLAIMS), "joiner adopt took NodeClaims from a running Karpenter")
    rig.karpenter.stop()
    _joiner(rig, "resume")
    _joiner(rig, "pause")
    _joiner(rig, "adopt")  # it waits for the stopped controller's lease to lapse
    _require(not rig.box.kube.items(_NODE_CLAIMS), "joiner adopt left some of Karpenter's NodeClaims")
    rig.until("Joiner to have a NodeClaim for every instance", lambda: _joiners_instances(rig) == _running(rig), 180)
    _joiner(rig, "resume")
    rig.run_for(TICK_SECONDS + 15)  # in which Joiner would start to replace a node that it took to have drifted
    adoption = rig.measure(start)
    _require(_nodes_by_pod(rig) == pods, "adoption restarted or moved a pod")
    _require(not adoption.launched, "Joiner launched an instance because of the adoption")
    return adoption


def _grow(rig: Rig) -> None:
    """Doubles the workload, so that Joiner has nodes of its own to hand back as well as adopted ones."""
    adopted = _running(rig)
    for service in rig.services:
        rig.box.kube.scale(service.name, 2 * service.replicas)
    rig.until("the doubled workload to run", rig.all_run)
    _require(_joiners_instances(rig) - adopted, "Joiner needed no node of its own; try a larger SCALE")


def _hand_back(rig: Rig) -> Phase:
    start, joiners = rig.now(), _running(rig)
    rig.box.deploy(rig.config("handBack"))
    rig.karpenter.start(holds_lease=True)
    _stand_in_for_karpenters_pod(rig)
    rig.until("Joiner's nodes to go", lambda: not joiners & _running(rig) and rig.all_run(), _HAND_BACK_SECONDS)
    karpenters = {claim.get("status", {}).get("nodeName") for claim in rig.box.kube.items(_NODE_CLAIMS)}
    nodes = _nodes_by_pod(rig)
    _require(len(nodes) == 2 * sum(service.replicas for service in rig.services), "some pods are not running")
    _require(set(nodes.values()) <= karpenters, "some pods run on nodes that are not Karpenter's")
    return rig.measure(start)


def _stand_in_for_karpenters_pod(rig: Rig) -> None:
    """Joiner hands back only once it sees such a pod, on a node of no pool. The controller itself runs outside."""
    room = {"cpu": "2", "memory": "4Gi", "pods": "10"}
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "system", "labels": {"kubernetes.io/hostname": "system"}},
        "spec": {"taints": [{"key": "CriticalAddonsOnly", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room, "conditions": [ready_condition(True)]},
    }
    pod = live_sandbox.pod("karpenter", 100, 128 * MIB, nodeName="system")
    pod["metadata"]["labels"] = {"app.kubernetes.io/name": "karpenter"}
    rig.box.kube.create(node)
    rig.box.kube.create(pod)


def _joiner(rig: Rig, *arguments: str, status: int = 0) -> None:
    """Runs a real command against the sandbox, whose environment this process has. Its output goes to the run's log."""
    command = " ".join(("joiner", *arguments))
    print(f"$ {command}", flush=True)
    process = subprocess.Popen([sys.executable, "-c", "from joiner_cli.main import app; app()", *arguments])
    try:
        rig.until(f"`{command}` to end", lambda: process.poll() is not None)
    finally:
        process.kill()
    _require(process.returncode == status, f"`{command}` exited with {process.returncode}, and not with {status}")


def _nodes_by_pod(rig: Rig) -> dict[str, str]:
    """Returns the node of each running pod of the workload, by the pod's uid."""
    return {
        pod["metadata"]["uid"]: pod["spec"]["nodeName"]
        for pod in rig.box.kube.pods()
        if pod["metadata"]["name"].startswith(PREFIX)
        and pod["status"]["phase"] == "Running"
        and "deletionTimestamp" not in pod["metadata"]
    }


def _running(rig: Rig) -> set[str]:
    return {machine.instance_id for machine in rig.machines() if machine.ended_at is None}


def _joiners_instances(rig: Rig) -> set[str]:
    return {claim.instance_id for claim in rig.box.state().claims if claim.instance_id}


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise RaceError(otherwise)
