"""Boots each instance from its real user data, and registers its Node."""

from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus

from joiner.kube.transport import KubeError
from joiner.model.k8s.labels import region_of
from joiner_sandbox.cloud.account import Account
from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.control_plane import KUBELET_USER, SERVES_DRA, ControlPlane
from joiner_sandbox.environment import LOOPBACK
from joiner_sandbox.kube_client import Object, collection_of
from joiner_sandbox.kubelet import boot, dra_drivers
from joiner_sandbox.kubelet.cni import Cni
from joiner_sandbox.kubelet.resources import attach_limit, device_resources, node_resources
from joiner_sandbox.kubelet.volumes import csi_node


class Kubelets:
    def __init__(self, plane: ControlPlane, account: Account, cni: Cni) -> None:
        self._client, self._admin, self._account = plane.client(KUBELET_USER), plane.admin, account
        self._endpoint, self._cni = plane.url, cni
        self._vpc_resources: dict[str, dict[str, str]] = {}  # by instance
        # Given what a device plugin would advertise, returns what it does, as with time slicing or MIG.
        self.device_plugin: Callable[[dict[str, str]], dict[str, str]] = lambda devices: devices
        self.dra_driver: Callable[[Object], Object] = lambda published: published  # the same for a ResourceSlice
        self._tried: set[tuple[str, float | None]] = set()  # each boot, as its instance and its start after a stop
        self.memory_loss = 0.07  # real nodes lose somewhat less than the planner allows for
        self.attach_limit: int | None = None  # as the EBS driver's --volume-attach-limit
        self.broken: Callable[[Machine], bool] = lambda _: False  # such an instance runs, and never registers
        self.dies: Callable[[Machine], bool] = lambda _: False  # EC2 ends such an instance when it would have booted
        self.late_labels: dict[str, str] = {}  # added once a Node exists, as node-feature-discovery adds them
        self.passing_taints: dict[str, float] = {}  # by key: how many seconds after a boot its owner lifts it
        self._lift_at: dict[tuple[str, str], float] = {}  # by node and key
        self.boot_seconds: Callable[[Machine], float] = lambda _: 0
        self.failures: dict[str, str] = {}
        self.on_boot: Callable[[Machine], None] = lambda _: None

    def boot(self, ready: bool = True, devices: bool = True) -> list[Machine]:
        """Boots the instances that have not booted yet, and returns them. Lifts the taints that have passed."""
        self._lift_passing_taints()
        with self._account.lock:
            machines = list(self._account.fleets.machines.values())
        now = self._account.clock.now()
        due = [
            machine
            for machine in machines
            if (machine.instance_id, machine.started_at) not in self._tried
            and not (machine.ended_at is not None or machine.is_stopped)
            and (machine.started_at or machine.launched_at) + self.boot_seconds(machine) <= now
        ]
        for machine in due:
            self._tried.add((machine.instance_id, machine.started_at))
            self._vpc_resources[machine.instance_id] = self._cni.attach(machine)
            try:
                self._client.unless_gone("POST", "/api/v1/nodes", self._node(machine))  # a restart may find its Node
                limits = csi_node(machine.hostname, self.attach_limit or attach_limit(machine))
                self._client.unless_gone("POST", collection_of(limits), limits)
            except boot.BootError as error:
                self.failures[machine.instance_id] = str(error)
            else:
                self._add_late_labels_and_taints(machine.hostname)
                self.set_ready(machine.hostname, ready)
                if devices:
                    self.advertise_devices(machine)
            self.on_boot(machine)
        return due

    def set_ready(self, name: str, ready: bool = True) -> None:
        self._client.unless_gone(
            "PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": [ready_condition(ready)]}}
        )

    def report(self, name: str, condition: str, status: str) -> None:
        """Sets a Node condition, as a node monitoring agent does while the kubelet stays healthy."""
        conditions = [ready_condition(True), {"type": condition, "status": status}]
        self._client.patch(f"/api/v1/nodes/{name}/status", {"status": {"conditions": conditions}})

    def advertise_devices(self, machine: Machine) -> None:
        """Does what the node's DRA drivers and device plugins do."""
        resources = device_resources(machine)
        for driver, resource in self._dra_drivers():
            resources.pop(resource, None)
            node = self._admin.get(f"/api/v1/nodes/{machine.hostname}")
            if published := dra_drivers.resource_slice(machine, node["metadata"]["uid"], driver):
                self._client.create(self.dra_driver(published))
        if devices := self.device_plugin(resources) | self._vpc_resources[machine.instance_id]:
            status = {"capacity": devices, "allocatable": devices}
            self._client.unless_gone("PATCH", f"/api/v1/nodes/{machine.hostname}/status", {"status": status})

    def _dra_drivers(self) -> list[tuple[str, str]]:
        classes = self._admin.items("/apis/resource.k8s.io/v1/deviceclasses") if SERVES_DRA else []
        names = {each["metadata"]["name"] for each in classes}
        return [entry for name, entry in dra_drivers.DRIVERS.items() if name in names]

    def _add_late_labels_and_taints(self, name: str) -> None:
        if self.late_labels:
            self._admin.unless_gone("PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": self.late_labels}})
        for key, seconds in self.passing_taints.items():
            self._lift_at[name, key] = self._account.clock.now() + seconds
            self._set_taint(name, key, is_set=True)

    def _lift_passing_taints(self) -> None:
        for (name, key), lift_at in list(self._lift_at.items()):
            if lift_at <= self._account.clock.now():
                del self._lift_at[name, key]
                self._set_taint(name, key, is_set=False)

    def _set_taint(self, name: str, key: str, is_set: bool) -> None:
        """Adds or lifts one taint, and tries again if another writer changes the Node meanwhile."""
        path = f"/api/v1/nodes/{name}"
        while True:
            try:
                node = self._admin.get(path)
                taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != key]
                taints += [{"key": key, "effect": "NoSchedule"}] if is_set else []
                version = {"resourceVersion": node["metadata"]["resourceVersion"]}
                self._admin.patch(path, {"metadata": version, "spec": {"taints": taints}})
                return
            except KubeError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return
                if error.status != HTTPStatus.CONFLICT:
                    raise

    def _node(self, machine: Machine) -> Object:
        if self.dies(machine):
            self._account.end_instance(machine.instance_id, "Server.InternalError", "Internal error on launch")
            raise boot.BootError("EC2 has ended it")
        if self.broken(machine):
            raise boot.BootError("its image is broken")
        setup = boot.read(machine.image.system, machine.user_data)
        cluster = (self._account.cluster.name, self._endpoint, self._account.certificate_authority)
        if any(given not in (None, own) for given, own in zip(setup.cluster, cluster, strict=True)):
            raise boot.BootError(f"the user data is not for the cluster {cluster[0]}, with its endpoint and CA")
        capacity, allocatable = node_resources(machine, setup, self.memory_loss)
        own = {
            "kubernetes.io/hostname": machine.hostname,
            "kubernetes.io/os": "windows" if setup.system == "Windows" else "linux",
            "kubernetes.io/arch": "arm64" if machine.image.arch == "arm64" else "amd64",
            # On EKS, the cloud controller manager adds these.
            "node.kubernetes.io/instance-type": machine.description["InstanceType"],
            "topology.kubernetes.io/zone": machine.zone,
            "topology.kubernetes.io/region": region_of(machine.zone),
            "topology.k8s.aws/zone-id": machine.zone_id,
        }
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": machine.hostname, "labels": own | setup.labels},
            "spec": {
                "providerID": f"aws:///{machine.zone}/{machine.instance_id}",
                "taints": setup.config.get("registerWithTaints", []),
            },
            "status": {
                "capacity": capacity,
                "allocatable": allocatable,
                "conditions": [ready_condition(False)],
                # Loopback, so that `kubectl logs` can never make the API server dial out.
                "addresses": [{"type": "InternalIP", "address": LOOPBACK}],
                "nodeInfo": {"kubeletVersion": f"v{self._account.version}.0", "osImage": setup.system},
            },
        }


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def ready_condition(ready: bool) -> Object:
    return {
        "type": "Ready",
        "status": str(ready),
        "reason": "KubeletReady" if ready else "KubeletNotReady",
        "lastHeartbeatTime": timestamp(),
        "lastTransitionTime": timestamp(),
    }
