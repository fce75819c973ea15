"""Stands in for the VPC CNI and the VPC resource controller, once the cluster has an aws-node DaemonSet.

They are configured by that DaemonSet's environment, as on EKS. A pod for which its node has no address never starts.
"""

import threading

from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.kube_client import KubeClient, Object

_POD_ENI = "vpc.amazonaws.com/pod-eni"
_BRANCHES_BY_SIZE = {"large": 9, "xlarge": 18, "2xlarge": 38, "4xlarge": 54}  # of the c, m and r families
_DAEMON_SETS = "/apis/apps/v1/namespaces/kube-system/daemonsets?fieldSelector=metadata.name%3Daws-node"


class Cni:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._addresses: dict[str, int] = {}  # by node
        self._holders: dict[str, set[str]] = {}  # by node: the uids of the pods that have an address

    def attach(self, machine: Machine) -> dict[str, str]:
        """Gives a new node its addresses, and returns the resources that the VPC resource controller advertises."""
        with self._lock:
            self._addresses.pop(machine.hostname, None)
            self._holders[machine.hostname] = set()
        daemon_sets = self._client.items(_DAEMON_SETS)
        if not daemon_sets or machine.image.system == "Windows":
            return {}
        containers = daemon_sets[0]["spec"]["template"]["spec"]["containers"]
        enabled = {each["name"] for one in containers for each in one.get("env", ()) if each.get("value") == "true"}

        family, _, size = machine.description["InstanceType"].partition(".")
        branches = _BRANCHES_BY_SIZE.get(size, 0) if "ENABLE_POD_ENI" in enabled and family[0] in "cmr" else 0
        network = machine.description["NetworkInfo"]
        interfaces = network["MaximumNetworkInterfaces"] - bool(branches)
        interfaces -= "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG" in enabled
        per_interface = (network["Ipv4AddressesPerInterface"] - 1) * (
            16 if "ENABLE_PREFIX_DELEGATION" in enabled else 1
        )
        self._addresses[machine.hostname] = interfaces * per_interface
        return {_POD_ENI: str(branches)} if branches else {}

    def assign(self, pod: Object) -> bool:
        """Gives a pod an address if it needs one. Returns False if its node has none left."""
        spec = pod["spec"]
        has_branch = any(_POD_ENI in each.get("resources", {}).get("limits", {}) for each in spec["containers"])
        with self._lock:
            if spec["nodeName"] not in self._addresses or spec.get("hostNetwork") or has_branch:
                return True
            holders = self._holders[spec["nodeName"]]
            if len(holders) < self._addresses[spec["nodeName"]]:
                holders.add(pod["metadata"]["uid"])
            return pod["metadata"]["uid"] in holders

    def release(self, pod: Object) -> None:
        with self._lock:
            self._holders.get(pod["spec"]["nodeName"], set()).discard(pod["metadata"]["uid"])
