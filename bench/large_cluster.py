"""A cluster too large for a real control plane on one machine, as the API server and EC2 would describe it.

Its pods and nodes are copies of real ones, with every field that Joiner has to skip.
"""

import itertools
import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from unittest import mock

from moto.core.responses import ActionResult
from moto.ec2.responses import EC2Response
from msgspec.structs import replace

from bench import live_sandbox
from bench.bench_pool import DAEMON_SETS, BenchPool
from joiner.aws.clients import Json
from joiner.model.ec2.catalog import ON_DEMAND, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import MIB
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, limit_usage_of
from joiner_local.bundled_types import DEFAULT_ZONES
from joiner_sandbox.kube_client import Object
from joiner_sandbox.sandbox import Sandbox

PODS_PER_NODE = 30
_REPLICAS = 90
_TYPES = ("m7i.4xlarge", "c7i.8xlarge", "r7i.4xlarge")
_PENDING_SHARE = 300


class LargeCluster:
    """A third of its Deployments spread over zones, a third prefer to keep apart, and half have a budget."""

    def __init__(self, box: Sandbox, bench_pool: BenchPool, nodes: int, has_pending: bool) -> None:
        self._bench_pool = bench_pool
        self._pod, self._node, self._claim, self._instance = _samples(box)
        draw, apps = random.Random(0), nodes * (PODS_PER_NODE - len(DAEMON_SETS)) // _REPLICAS
        self._sizes = [(draw.choice([100, 250, 500, 750]), draw.choice([256, 512, 1024, 2048])) for _ in range(apps)]
        self._nodes = [
            (f"ip-10-1-{n // 250}-{n % 250}.ec2.internal", f"i-{n:017x}", _TYPES[n // 3 % 3], DEFAULT_ZONES[n % 3])
            for n in range(nodes)
        ]
        self._pending = nodes * PODS_PER_NODE // _PENDING_SHARE * has_pending

    def lists(self) -> dict[str, Iterator[Object]]:
        budgets = (
            {
                "metadata": {"name": f"app-{app}", "namespace": _namespace(app)},
                "spec": {"selector": {"matchLabels": {"app": f"app-{app}"}}, "maxUnavailable": "10%"},
                "status": {"disruptionsAllowed": 9},
            }
            for app in range(0, len(self._sizes), 2)
        )
        return {
            "/api/v1/pods": itertools.chain(self._running(), self._unbound()),
            "unbound": self._unbound(),
            "/api/v1/nodes": (self._as_node(*each) for each in self._nodes),
            "/apis/apps/v1/daemonsets": iter(DAEMON_SETS),
            "/apis/policy/v1/poddisruptionbudgets": budgets,
            "/api/v1/namespaces": ({"metadata": {"name": _namespace(app)}} for app in range(100)),
        }

    def claims(self) -> Iterator[NodeClaim]:
        bench_pool, copied = (
            self._bench_pool,
            ("created_at", "image", "fingerprint", "subnet", "security_groups", "launch"),
        )
        for name, instance_id, kind, zone in self._nodes:
            offering = Offering(kind, zone, ON_DEMAND, bench_pool.catalog.price(kind, zone, ON_DEMAND) or 0)
            claim = _ready_claim(
                name, instance_id, offering, bench_pool.options.node_template.capacity(bench_pool.catalog.types[kind])
            )
            yield replace(claim, **{field: getattr(self._claim, field) for field in copied})

    def instance_pages(self, box: Sandbox) -> list[str]:
        """DescribeInstances pages. Each instance has two interfaces of 15 addresses, as with the VPC CNI.

        moto writes one interface, and is too slow for more.
        """
        addresses = [
            {"PrivateIpAddress": f"10.1.0.{n}", "PrivateDnsName": f"ip-10-1-0-{n}.ec2.internal", "Primary": not n}
            for n in range(15)
        ]
        attachment = {"AttachTime": datetime.now(UTC), "Status": "attached", "DeleteOnTermination": True}
        interface = {
            "PrivateIpAddresses": addresses,
            "Attachment": attachment,
            "Groups": self._instance["SecurityGroups"],
        }
        more = {
            "NetworkInterfaces": [interface] * 2,
            "BlockDeviceMappings": [{"DeviceName": "/dev/xvda", "Ebs": attachment}],
        }
        blanks = {"InstanceId": "{0}", "InstanceType": "{1}", "Placement": {"AvailabilityZone": "{2}"}}
        answer, bodies = ActionResult({"Reservations": [{"Instances": [self._instance | more | blanks]}]}), []
        client = box.lambdas.aws("sample", box.region).client("ec2")
        client.meta.events.register("after-call", lambda http_response, **_: bodies.append(http_response.text))
        with mock.patch.object(EC2Response, "describe_instances", return_value=answer):
            client.describe_instances()
        item = bodies[0].partition("<reservationSet>")[2].rpartition("</reservationSet>")[0]
        pages: list[str] = []
        for start in range(0, len(self._nodes), 1000):
            items = "".join(item.format(*each[1:]) for each in self._nodes[start : start + 1000])
            more_follow = f"<nextToken>{len(pages) + 1}</nextToken>" * (start + 1000 < len(self._nodes))
            pages.append(
                f"<DescribeInstancesResponse><reservationSet>{items}</reservationSet>{more_follow}</DescribeInstancesResponse>"
            )
        return pages

    def _as_node(self, name: str, instance_id: str, kind: str, zone: str) -> Object:
        node_template, of_type, node = (
            self._bench_pool.options.node_template,
            self._bench_pool.catalog.types[kind],
            self._node,
        )
        own = node_template.node_labels({}, of_type, Offering(kind, zone, ON_DEMAND, 0)) | {labels.HOSTNAME: name}
        amounts = {"capacity": node_template.capacity(of_type), "allocatable": node_template.allocatable(of_type)}
        status = {field: {k: f"{v}{'m' * (k == 'cpu')}" for k, v in each.items()} for field, each in amounts.items()}
        images = [
            {"names": [f"example.com/app-{n}@sha256:{'ab' * 32}", f"example.com/app-{n}:1"], "sizeBytes": 1}
            for n in range(30)
        ]
        return node | {
            "metadata": node["metadata"] | {"name": name, "uid": name, "labels": node["metadata"]["labels"] | own},
            "spec": {"providerID": f"aws:///{zone}/{instance_id}"},
            "status": node["status"] | status | {"images": images},
        }

    def _running(self) -> Iterator[Object]:
        """In the API server's order, which keeps each Deployment's pods together."""
        for app, (millicores, memory) in enumerate(self._sizes):
            sample = self._variant("ReplicaSet", f"app-{app}", _namespace(app), millicores, memory, _rules(app))
            for number in range(app * _REPLICAS, (app + 1) * _REPLICAS):
                yield _placed(sample, number, self._nodes[number % len(self._nodes)][0])
        for each in DAEMON_SETS:
            sample = self._variant("DaemonSet", each["metadata"]["name"], "default", 50, 64, {})
            yield from (_placed(sample, number, node[0]) for number, node in enumerate(self._nodes))

    def _unbound(self) -> Iterator[Object]:
        elsewhere = {"nodeSelector": {labels.INSTANCE_PREFIX + "family": "m6a"}}
        refused = {
            "phase": "Pending",
            "conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}],
        }
        for number in range(self._pending):
            app = len(self._sizes) + number % 10
            sample = self._variant(
                "ReplicaSet", f"app-{app}", "default", 500 + 250 * (app % 10), 4096, _rules(app) | elsewhere
            )
            yield _placed(sample, number, "") | {"status": refused}

    def _variant(self, kind: str, app: str, namespace: str, millicores: int, memory: int, rules: Object) -> Object:
        pod: Object = json.loads(json.dumps(self._pod))
        owner = {"apiVersion": "apps/v1", "kind": kind, "name": app, "uid": app, "controller": True}
        pod["metadata"] |= {"name": app, "namespace": namespace, "ownerReferences": [owner]}
        pod["metadata"]["labels"]["app"] = app
        pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": f"{millicores}m", "memory": f"{memory}Mi"}}
        pod["spec"] |= rules
        return pod


def _placed(sample: Object, number: int, node: str) -> Object:
    name = f"{sample['metadata']['name']}-{number}"
    return sample | {
        "metadata": sample["metadata"] | {"name": name, "uid": name},
        "spec": sample["spec"] | {"nodeName": node},
    }


def _namespace(app: int) -> str:
    return f"team-{app % 100}"


def _rules(app: int) -> Object:
    own = {"labelSelector": {"matchLabels": {"app": f"app-{app}"}}}
    spread = own | {"topologyKey": labels.ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    apart = [{"weight": 100, "podAffinityTerm": own | {"topologyKey": labels.HOSTNAME}}]
    choices: list[Object] = [
        {},
        {"topologySpreadConstraints": [spread]},
        {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}}},
    ]
    return choices[app % 3]


def _samples(box: Sandbox) -> tuple[Object, Object, NodeClaim, Json]:
    """Returns objects to copy, from a real pod on a node that Joiner has launched."""
    box.kube.create(live_sandbox.like_a_service(live_sandbox.pod("sample", 500, 512 * MIB), "sample"))

    def step() -> bool:
        box.tick("provision")
        box.kubelets.boot()
        return not any(pod.unready for pod in live_sandbox.api(box).pods()) and all(
            c.ready_at for c in box.state().claims
        )

    live_sandbox.wait(step)
    box.tick("consolidate")
    (claim,), (node,) = box.state().claims, box.kube.nodes()
    box.table.write(delete=[claim])
    instance = box.account.instances.describe_instances({})["Reservations"][0]["Instances"][0]
    return box.kube.get("/api/v1/namespaces/default/pods/sample"), node, claim, instance


def _ready_claim(node: str, instance_id: str, offering: Offering, capacity: dict[str, int]) -> NodeClaim:
    return NodeClaim(
        id=instance_id,
        pool="default",
        node_class="default",
        phase=NodeClaimPhase.READY,
        created_at=0,
        limit_usage=limit_usage_of(capacity, offering.price),
        instance_id=instance_id,
        offering=offering,
        node=node,
        ready_at=0,
    )
