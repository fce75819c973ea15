"""A real etcd, kube-apiserver, kube-scheduler and kube-controller-manager, on loopback."""

import base64
import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from joiner.kube.transport import HttpTransport, KubeError
from joiner.model.config import cluster
from joiner_local import conda
from joiner_sandbox.certificates import write_certificate
from joiner_sandbox.environment import LOOPBACK
from joiner_sandbox.kube_client import KubeClient
from joiner_sandbox.processes import ProcessGroup

VERSION = os.environ.get("JOINER_SANDBOX_KUBERNETES") or "1.34"  # a minor version that conda-forge has
SERVES_DRA = int(VERSION.split(".")[1]) >= 34  # as resource.k8s.io/v1
KUBELET_USER = "system:node:sandbox"

_USERS = {
    "admin": "system:masters",
    "system:kube-scheduler": "",  # the bootstrap RBAC roles cover it
    "system:kube-controller-manager": "system:masters",
    KUBELET_USER: "system:masters",
}
_CONTROLLERS = (
    "deployment,replicaset,daemonset,statefulset,job,cronjob,disruption,garbagecollector,namespace,serviceaccount,"
    "nodelifecycle,taint-eviction-controller,podgc,persistentvolume-binder,pvc-protection,pv-protection,ephemeral-volume"
    ",resource-claim-controller"
)
_WRITES = ["create", "update", "patch", "delete"]
# What EKS's published policy records of pods and nodes.
_AUDIT_RULES = [
    {
        "level": "Request",
        "users": [KUBELET_USER],
        "verbs": _WRITES,
        "resources": [{"resources": ["nodes/status", "pods/status"]}],
    },
    {
        "level": "RequestResponse",
        "verbs": _WRITES,
        "resources": [{"resources": ["pods", "pods/*", "nodes", "nodes/*"]}],
    },
]
_START_SECONDS = 120
_DEFAULT_SCHEDULER = "default-scheduler"


class Rate(NamedTuple):
    """A limit on a controller's requests to the API server."""

    per_second: int
    burst: int


DEFAULT_RATE = Rate(20, 30)  # kube-controller-manager's own
FAST_RATE = Rate(1000, 1000)  # the sandbox's


def programs() -> Path:
    return conda.programs("kubernetes", [f"kubernetes-server={VERSION}", f"kubernetes-client={VERSION}", "etcd"])


class ControlPlane:
    def __init__(self, group: ProcessGroup, binaries: Path) -> None:
        self._group, self.binaries = group, binaries
        self._etcd_port, self._peer_port, self._port = _free_ports(3)
        self._tokens = {user: secrets.token_hex(16) for user in _USERS}
        self.url = f"https://{LOOPBACK}:{self._port}"
        self.kubeconfig = group.folder / "admin.kubeconfig"
        self.audit_log = group.folder / "audit.log"
        self.certificate_authority = base64.b64encode(write_certificate(group.folder)).decode()
        self.admin = self.client("admin")
        self.scoring = cluster.Scoring()

    def client(self, user: str) -> KubeClient:
        target = cluster.ControlPlane("sandbox", self.url, self.certificate_authority, "", VERSION)
        return KubeClient(HttpTransport(lambda: target, lambda: self._tokens[user]))

    def start(self, token_webhook: str) -> None:
        """`token_webhook` checks the Lambdas' tokens, as EKS's authenticator does."""
        self._write_files(token_webhook)
        etcd, peer = f"http://{LOOPBACK}:{self._etcd_port}", f"http://{LOOPBACK}:{self._peer_port}"
        self._spawn(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=10",
            "--election-timeout=100",
            "--unsafe-no-fsync",  # the data is thrown away
        )
        self._await("etcd", lambda: socket.create_connection((LOOPBACK, self._etcd_port), 1).close())
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",  # Endpoints may not hold a loopback address
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authentication-token-webhook-config-file=authenticator.kubeconfig",
            "--authentication-token-webhook-version=v1",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--delete-collection-workers=8",  # a reset deletes every pod in one call
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--service-cluster-ip-range=10.100.0.0/24",  # only numbers: never bound or dialled
            "--audit-policy-file=audit-policy.json",
            f"--audit-log-path={self.audit_log}",
            "--audit-log-maxsize=100000",
        )
        self._await("kube-apiserver", lambda: self.admin.transport.request("GET", "/readyz"))
        self.add_scheduler(_DEFAULT_SCHEDULER)
        self._start_controllers(FAST_RATE)
        # Pods are refused until their namespace has its service account.
        self._await(
            "kube-controller-manager", lambda: self.admin.get("/api/v1/namespaces/default/serviceaccounts/default")
        )

    def use_controller_rate(self, rate: Rate) -> None:
        """Restarts kube-controller-manager with this limit on each controller's requests, and waits until it works."""
        self._group.stop("kube-controller-manager")
        account = "/api/v1/namespaces/kube-public/serviceaccounts/default"
        self.admin.unless_gone("DELETE", account, None)
        self._start_controllers(rate)
        self._await("kube-controller-manager", lambda: self.admin.get(account))

    def use_scoring(self, scoring: cluster.Scoring) -> None:
        """Restarts the default scheduler with this scoring strategy, unless it has it already."""
        if scoring != self.scoring:
            self.scoring = scoring
            self._group.stop(_DEFAULT_SCHEDULER)
            self.add_scheduler(_DEFAULT_SCHEDULER)

    @property
    def scoring_strategy(self) -> dict[str, object]:
        """The scoring strategy, as both kube-scheduler's configuration and EKS's DescribeCluster write it."""
        return {
            "type": "MostAllocated" if self.scoring.most_allocated else "LeastAllocated",
            "resources": [{"name": resource, "weight": weight} for resource, weight in self.scoring.weights],
        }

    def add_scheduler(self, name: str, **settings: object) -> None:
        resource_fit = {"name": "NodeResourcesFit", "args": {"scoringStrategy": self.scoring_strategy}}
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": "kube-scheduler.kubeconfig", "qps": 1000, "burst": 1000},
            "leaderElection": {"leaderElect": False},
            "podMaxBackoffSeconds": 1,  # the default of 10 s would only slow the loop down
            "profiles": [{"schedulerName": name, "pluginConfig": [resource_fit]}],
        }
        (self._group.folder / f"{name}.json").write_text(json.dumps(config | settings))
        self._group.spawn(name, self.binaries / "kube-scheduler", [f"--config={name}.json", "--secure-port=0"])

    def check(self) -> None:
        for name in self._group.exited():
            raise conda.SetupError(f"{name} has exited:\n{self._group.log_tail(name)}")

    def _start_controllers(self, rate: Rate) -> None:
        self._spawn(
            "kube-controller-manager",
            "--kubeconfig=kube-controller-manager.kubeconfig",
            f"--controllers={_CONTROLLERS}",
            "--node-monitor-grace-period=240h",  # so that stand-in nodes need no leases
            "--node-monitor-period=200ms",  # the default of 5 s delays lifting the not-ready taint
            "--secure-port=0",
            "--leader-elect=false",
            f"--kube-api-qps={rate.per_second}",
            f"--kube-api-burst={rate.burst}",
        )

    def _spawn(self, name: str, *flags: str) -> None:
        self._group.spawn(name, self.binaries / name, flags)

    def _await(self, name: str, probe: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            self.check()
            with contextlib.suppress(OSError, KubeError):
                probe()
                return
            time.sleep(0.05)
        raise conda.SetupError(f"{name} did not become ready:\n{self._group.log_tail(name)}")

    def _write_files(self, token_webhook: str) -> None:
        folder = self._group.folder
        rows = (",".join(filter(None, (self._tokens[user], user, user, group))) for user, group in _USERS.items())
        (folder / "tokens.csv").write_text("\n".join(rows) + "\n")
        server = {"server": self.url, "certificate-authority-data": self.certificate_authority}
        files = {
            f"{user.rpartition(':')[2]}.kubeconfig": _kubeconfig(server, {"token": token})
            for user, token in self._tokens.items()
        }
        files["authenticator.kubeconfig"] = _kubeconfig({"server": token_webhook}, {})
        files["audit-policy.json"] = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": _AUDIT_RULES,
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))


def _kubeconfig(server: dict[str, str], user: dict[str, str]) -> dict[str, object]:
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sandbox", "cluster": server}],
        "users": [{"name": "sandbox", "user": user}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        "current-context": "sandbox",
    }


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
