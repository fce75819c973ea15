"""Makes new nodes differ from what Joiner predicts for them."""

import itertools

from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.kube_client import Object, collection_of
from joiner_sandbox.sandbox import Sandbox

_PASSING_TAINT = "node.cilium.io/agent-not-ready"
_LATE_LABEL = {"feature.example.com/scanned": "true"}
_LIMITED_NAMESPACE = "limited"


class NodeFaults:
    """Each method arms one fault, for the instances that boot from then on. `struck` notes each."""

    def __init__(self, sandbox: Sandbox, struck: list[str]) -> None:
        self._kube, self._kubelets, self._struck = sandbox.kube, sandbox.kubelets, struck

    def enlarge_daemon_pods(self, cpu: str) -> None:
        """Adds a DaemonSet whose template requests nothing, and a LimitRange that gives its pods this much CPU."""
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": _LIMITED_NAMESPACE}}
        limit_range = {
            "apiVersion": "v1",
            "kind": "LimitRange",
            "metadata": {"name": "defaults", "namespace": _LIMITED_NAMESPACE},
            "spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": cpu}}]},
        }
        self._create_unless_present(namespace, limit_range, _daemon_set("logs", _LIMITED_NAMESPACE, {}, {}))
        self._struck.append(f"a LimitRange gives DaemonSet pods {cpu} of CPU")

    def label_late(self, cpu: str) -> None:
        """Labels each node after its boot, and adds a DaemonSet that selects the label and requests this much CPU."""
        self._kubelets.late_labels = _LATE_LABEL
        self._create_unless_present(_daemon_set("scanner", "default", {"cpu": cpu}, _LATE_LABEL))
        self._struck.append(f"a late label brings DaemonSet pods with {cpu} of CPU")

    def taint_for(self, seconds: float) -> None:
        """Gives each node Cilium's taint, which no pool declares, for its first seconds."""
        self._kubelets.passing_taints = {_PASSING_TAINT: seconds}
        self._struck.append(f"new nodes are tainted for {seconds} s")

    def lose_memory(self, share: float) -> None:
        """Has the hypervisor and the kernel keep this share of each node's memory."""
        self._kubelets.memory_loss = share
        self._struck.append(f"new nodes lose {share:.0%} of their memory")

    def end_new_instances(self, count: float) -> None:
        """Has EC2 end this many instances before they boot."""
        numbers = itertools.count()

        def dies(machine: Machine) -> bool:
            is_struck = next(numbers) < count
            if is_struck:
                self._struck.append(f"{machine.instance_id} died")
            return is_struck

        self._kubelets.dies = dies

    def stop(self) -> None:
        """Lets instances boot again. The other faults are how the cluster is, so they stay."""
        self._kubelets.dies = lambda _: False

    def _create_unless_present(self, *objects: Object) -> None:
        for each in objects:
            self._kube.unless_gone("POST", collection_of(each), each)


def _daemon_set(name: str, namespace: str, requests: dict[str, str], node_selector: dict[str, str]) -> Object:
    """Returns a DaemonSet that runs as node agents do: on tainted nodes too, and preempting other pods."""
    spec = {
        "containers": [{"name": name, "image": "pause", "resources": {"requests": requests}}],
        "nodeSelector": node_selector,
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "system-node-critical",
    }
    template = {"metadata": {"labels": {"app": name}}, "spec": spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }
