"""Metrics over OTLP, as a receiver gets them. tests/prometheus.py sends the same to a real Prometheus."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA

from joiner_functions import routes
from tests import karpenter
from tests.documents import cluster, deployment, node_pool

SECRET = "hunter2"
CREATED = "karpenter_nodeclaims_created_total"


class Receiver(ThreadingHTTPServer):
    status = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1/metrics"
        self.metrics, self.headers = [], {}
        self.has_request, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()

    def take(self):
        """Returns each point since the last call as its labels and its value, or None if it has ended, by metric."""
        points = {}
        for metric in self.metrics:
            for point in (*metric.gauge.data_points, *metric.sum.data_points):
                labels = {each.key: each.value.string_value for each in point.attributes}
                points.setdefault(metric.name, []).append((labels, None if point.flags else point.as_double))
        self.metrics = []
        return points


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
        receiver.has_request.set()
        receiver.may_answer.wait()
        receiver.headers = dict(self.headers)
        if receiver.status == 200:
            receiver.metrics += (
                ExportMetricsServiceRequest.FromString(body).resource_metrics[0].scope_metrics[0].metrics
            )
        self.send_response_only(receiver.status)
        self.end_headers()
        if receiver.status != 200:
            self.wfile.write(f"no such key: {self.headers['Authorization']}".encode())


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def push(loop, receiver):
    loop.box.tick("consolidate", "export")
    return receiver.take()


def values(points, name, **labels):
    return [value for own, value in points.get(name, ()) if own.items() >= labels.items()]


def test_gauges_follow_the_nodes_and_end_with_them(loop, receiver):
    loop.start(cluster(otlp={"endpoint": receiver.url}), node_pool(limits={"cpu": 10}))
    loop.run_fleet(deployment("web", 2, "700m"), pods=2)
    (machine,) = loop.alive()
    own = {"cluster": "test", "node_name": machine.hostname, "nodepool": "default", "capacity_type": "on-demand"}

    points = push(loop, receiver)

    assert values(points, "karpenter_nodes_total_pod_requests", resource_type="cpu", **own) == [1.4]
    assert values(points, "karpenter_nodes_total_pod_requests", resource_type="pods", **own) == [2]
    assert values(points, "karpenter_nodepools_usage", resource_type="cpu") == [2]
    assert values(points, "karpenter_nodepools_limit", resource_type="cpu") == [10]
    assert values(points, "karpenter_nodepools_cost_total") == [pytest.approx(machine.price)]

    loop.empty("web")
    loop.minutes_until(lambda: not loop.box.state().claims)
    points = push(loop, receiver)
    assert values(points, "karpenter_nodes_allocatable", resource_type="cpu", **own) == [None]
    assert values(points, "karpenter_nodeclaims_disrupted_total", reason="empty", capacity_type="on-demand") == [1]
    assert "karpenter_nodes_allocatable" not in push(loop, receiver)

    loop.clock.jump(301)  # in which consolidate makes no pass
    loop.box.tick("export")
    assert values(receiver.take(), "karpenter_cluster_state_node_count") == [None]


@pytest.mark.parametrize(("temporality", "expected"), [("cumulative", [1, 1]), ("delta", [1, 0])])
def test_a_counter_outlives_an_outage_and_a_cold_start_and_no_secret_is_logged(loop, receiver, temporality, expected):
    otlp = {"endpoint": receiver.url, "headersParameter": "/team/otlp", "temporality": temporality}
    loop.start(cluster(otlp=otlp))
    headers = f"Authorization=Basic%20{SECRET}==, X-Scope-OrgID=shop"
    loop.box.aws.call("ssm", "put_parameter", Name="/team/otlp", Type="SecureString", Value=headers)
    push(loop, receiver)
    assert (receiver.headers["Authorization"], receiver.headers["X-Scope-OrgID"]) == (f"Basic {SECRET}==", "shop")

    receiver.status = 401
    loop.run_fleet(deployment("web", 1), pods=1)
    for _ in range(2):
        assert push(loop, receiver) == {}
        loop.clock.jump(400)
    assert loop.lambdas.metric("ExportFailures") == [1, 1]
    assert "answered 401: no such key" in loop.lambdas.logs("Metrics not exported")[0]["error"]
    assert SECRET not in json.dumps(loop.lambdas.output)

    receiver.status = 200
    loop.box.deploy(loop.box.config)
    loop.box.tick("export")
    (counter,) = [metric for metric in receiver.metrics if metric.name == CREATED]
    assert (counter.sum.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA) == (temporality == "delta")
    assert values(receiver.take(), CREATED, reason="provisioned") + values(push(loop, receiver), CREATED) == expected


def test_nodes_are_launched_while_the_receiver_hangs(loop, receiver):
    loop.start(cluster(otlp={"endpoint": receiver.url}))
    receiver.may_answer.clear()
    export = loop.in_background("export")
    loop.wait(receiver.has_request.is_set)
    receiver.has_request.clear()

    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision", "consolidate")

    assert (len(loop.alive()), receiver.has_request.is_set()) == (1, False)
    receiver.may_answer.set()
    export.join()


def test_a_dead_receiver_and_malformed_headers_are_named(loop, receiver):
    loop.start(cluster(otlp={"endpoint": "http://127.0.0.1:1/v1/metrics"}))
    loop.box.tick("export")
    loop.box.aws.call("ssm", "put_parameter", Name="/team/otlp", Type="SecureString", Value=f"Bearer {SECRET}")
    loop.redeploy(cluster(otlp={"endpoint": receiver.url, "headersParameter": "/team/otlp"}), node_pool())
    loop.box.tick("export")

    dead, malformed = (line["error"] for line in loop.lambdas.logs("Metrics not exported"))
    assert dead.startswith("cannot reach http://127.0.0.1:1/v1/metrics")
    assert malformed == "headersParameter does not hold headers; write them as name=value,name=value"
    assert "export" in routes.functions_on_tick(loop.box.config.cluster)


def test_shadow_mode_sends_nothing_that_karpenter_reports(loop, receiver):
    loop.start()
    loop.run_fleet(deployment("web", 1), pods=1)
    karpenter.take_over(loop, node_pool())
    loop.clock.jump(301)
    loop.redeploy(cluster(mode="shadow", otlp={"endpoint": receiver.url}), node_pool())

    assert push(loop, receiver) == {}
    assert loop.lambdas.logs("Metrics not exported") == []
