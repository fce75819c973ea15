"""All of Joiner with no AWS account. Nothing happens until the sandbox is stepped, which `live` does in real time."""

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterator

import msgspec
import yaml

from joiner.aws.clients import Json
from joiner.kube import karpenter, namespace_rbac
from joiner.kube.api import KubeApi
from joiner.manifests import crds
from joiner.model import events
from joiner.model.config.cluster import DEFAULT_REGION, Config
from joiner.model.config.node_class import NodeClass, Selector
from joiner.model.records.state import State
from joiner.state import bucket, history_table, table
from joiner.workflows.runtime.runtime import SETTINGS_PATH, Settings
from joiner.workflows.setup import apply_right_to_bind, rbac_yaml
from joiner_sandbox import bus, control_plane, environment
from joiner_sandbox.audit_feed import AuditFeed
from joiner_sandbox.clock import SandboxClock
from joiner_sandbox.cloud import authenticator
from joiner_sandbox.cloud.account import Account
from joiner_sandbox.cloud.server import CloudServer
from joiner_sandbox.kubelet.cni import Cni
from joiner_sandbox.kubelet.nodes import Kubelets
from joiner_sandbox.kubelet.pods import PodRunner
from joiner_sandbox.lambdas import Lambdas
from joiner_sandbox.processes import ProcessGroup

_STORE = "joiner-sandbox"  # names the table, the bucket and the instance profiles
_HISTORY = "joiner-sandbox-history"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


class Sandbox:
    def __init__(
        self, server: CloudServer, plane: control_plane.ControlPlane, clock: SandboxClock, pods: PodRunner
    ) -> None:
        self.server, self.plane, self.clock, self.pods = server, plane, clock, pods
        self.kube, self.lambdas = plane.admin, Lambdas(clock, server)
        self._serving = contextlib.ExitStack()
        self._roles_only_read = False

    def install(self, config: Config, types: Collection[str] | None = None) -> None:
        """Starts over with an empty account, and deploys into it. `types` limits the instance types that EC2 offers."""
        self._serving.close()
        self.clock.reset()
        self.plane.use_scoring(config.cluster.scoring)
        self.pods.becomes_ready = lambda _: True
        self.region = config.cluster.region or DEFAULT_REGION
        self.bus = bus.Bus(self.region, self.clock)
        self.account = Account(self.server, self.plane, config, self.region, types, self.bus, self.clock)
        self._serving.enter_context(self.account.serving())
        self.kubelets = Kubelets(self.plane, self.account, self.pods.cni)
        self.audit = AuditFeed(self.plane.audit_log, config.cluster.name)
        self.aws = self.lambdas.aws("admin", self.region)
        self.table = table.Table(self.aws, _STORE, self.clock, _HISTORY)
        self._create_table(_STORE, table.PARTITION_KEY, table.SORT_KEY)
        self._create_table(_HISTORY, history_table.PARTITION_KEY, history_table.SORT_KEY)
        where = {} if self.region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": self.region}}
        self.aws.call("s3", "create_bucket", Bucket=_STORE, **where)
        self.lambdas.output.clear()
        self.lambdas.hooks.clear()
        self.lambdas.page_size = None
        self.deploy(config)

    def _create_table(self, name: str, partition_key: str, sort_key: str) -> None:
        keys = {partition_key: "HASH", sort_key: "RANGE"}
        self.aws.call(
            "dynamodb",
            "create_table",
            TableName=name,
            BillingMode="PAY_PER_REQUEST",
            KeySchema=[{"AttributeName": key, "KeyType": role} for key, role in keys.items()],
            AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in keys],
        )

    def deploy(self, config: Config) -> None:
        """Changes the configuration, and keeps the account and its state."""
        self.config, body = config, bucket.encode_config(config)
        key = f"config/{hashlib.sha256(body).hexdigest()}.json"
        self.aws.call("s3", "put_object", Bucket=_STORE, Key=key, Body=body)
        settings = Settings(config.cluster.name, _STORE, _STORE, bus.NAME, _STORE, key, _STORE, config.cluster.shadow)
        arn = f"arn:aws:events:{self.region}:{environment.ACCOUNT}"
        arns = {"bus_arn": f"{arn}:event-bus/{bus.NAME}", "archive_arn": f"{arn}:archive/{bus.NAME}"}
        settings = msgspec.structs.replace(
            settings, history_table=_HISTORY, replay_rule_arn=f"{arn}:rule/{bus.NAME}/Replay", **arns
        )
        parameter = {"Name": f"{SETTINGS_PATH}/{config.cluster.name}", "Value": msgspec.json.encode(settings).decode()}
        self.aws.call("ssm", "put_parameter", Type="String", Overwrite=True, **parameter)
        with self.account.lock:
            for node_class in config.classes.values():
                self.account.seeder.seed(node_class)
            if config.cluster.live_pools:  # whose classes are not known yet
                discovery = (Selector(tags={"karpenter.sh/discovery": config.cluster.name}),)
                self.account.seeder.seed(NodeClass("", subnets=discovery, security_groups=discovery))
        for each in crds.definitions() if config.cluster.live_pools else ():
            self.kube.unless_gone("POST", karpenter.DEFINITIONS, each)
        namespace_rbac.apply(self.kube.transport, namespace_rbac.rules_by_namespace(config.cluster))
        apply_right_to_bind(KubeApi(self.kube.transport), config.cluster.binds_pods and not config.cluster.shadow)
        self._apply_cluster_roles(only_reads=config.cluster.shadow)
        self.lambdas.deploy(settings, self.region)

    def _apply_cluster_roles(self, only_reads: bool) -> None:
        """Gives the functions the ClusterRoles that `joiner rbac` prints, and waits until the API server uses those."""
        if only_reads == self._roles_only_read:
            return
        self._roles_only_read = only_reads
        for document in yaml.safe_load_all(rbac_yaml(only_reads=only_reads)):
            KubeApi(self.kube.transport).apply_rbac(document)
        # Of the roles that change, this one is applied last.
        write = {"verb": "patch", "group": "karpenter.sh", "resource": "nodepools", "subresource": "status"}
        review = {"spec": {"groups": ["joiner"], "resourceAttributes": write}}
        while (
            json.loads(self.kube.transport.request("POST", _ACCESS_REVIEWS, review))["status"]["allowed"] == only_reads
        ):
            time.sleep(0.02)

    def state(self) -> State:
        return self.table.read()

    def tick(self, *functions: str) -> None:
        for function in functions:
            self.lambdas.invoke(function, self.bus.tick())

    def due(self) -> Iterator[tuple[str, Json]]:
        """Takes each function and payload that is waiting to be delivered."""
        if "audit" in self.config.cluster.triggers and (payload := self.audit.next_payload(self.clock.now())):
            yield "audit", payload
        while waiting := self.bus.take():
            yield from waiting

    def deliver(self) -> None:
        for function, payload in self.due():
            self.lambdas.invoke(function, payload)

    def warn_spot(self, instance_id: str) -> Json:
        return self.bus.notify(events.SPOT_WARNING, {"instance-id": instance_id, "instance-action": "terminate"})


@contextlib.contextmanager
def running(skips_sleep: bool = False, new_group: Callable[[], ProcessGroup] = ProcessGroup) -> Iterator[Sandbox]:
    """Runs the control plane and moto until the block ends, however it ends."""
    binaries = control_plane.programs()
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # its retries while the API server starts are no news
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(CloudServer()))
        stack.enter_context(environment.isolated(server.url))
        plane = control_plane.ControlPlane(stack.enter_context(contextlib.closing(new_group())), binaries)
        plane.start(server.url + authenticator.PATH)
        for document in yaml.safe_load_all(rbac_yaml()):
            plane.admin.create(document)
        pods = stack.enter_context(
            contextlib.closing(PodRunner(plane.client(control_plane.KUBELET_USER), Cni(plane.admin)))
        )
        sandbox = Sandbox(server, plane, SandboxClock(skips_sleep), pods)
        stack.enter_context(sandbox.lambdas.installed())
        stack.callback(sandbox._serving.close)
        stack.callback(sandbox.lambdas.kill_all)
        yield sandbox
