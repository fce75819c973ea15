"""`make prometheus PROMETHEUS=FILE`: Karpenter's queries give the right answers on a real Prometheus.

It is not part of `make test`, as the Prometheus of conda-forge is too old to receive OTLP, and Debian's is built
without that.
"""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
import urllib3

from joiner_sandbox.processes import ProcessGroup
from tests.documents import CAPACITY_TYPE, cluster, daemon_set, deployment, needs, node_pool


@pytest.fixture
def prometheus(loop):
    """Yields the URL of a new Prometheus on loopback."""
    if not os.environ.get("PROMETHEUS"):
        pytest.fail("give the program, in version 2.47 or later: make prometheus PROMETHEUS=FILE")
    program = Path(os.environ["PROMETHEUS"]).absolute()
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False)
    flag = "--web.enable-otlp-receiver"
    if flag.lstrip("-") not in usage.stdout + usage.stderr:
        flag = "--enable-feature=otlp-write-receiver"  # before version 3
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"

    def is_ready():
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"http://{address}/-/ready", retries=False).status == 200

    with contextlib.closing(ProcessGroup()) as group:
        (group.folder / "empty.yml").write_text("")
        flags = [flag, "--config.file=empty.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        group.spawn("prometheus", program, flags)
        loop.wait(is_ready)
        yield f"http://{address}"


def test_karpenters_queries_follow_a_launch_and_an_interruption(loop, prometheus):
    def push():
        loop.clock.jump(1)
        loop.box.tick("consolidate", "export")
        assert [line["error"] for line in loop.lambdas.logs("Metrics not exported")] == []

    def ask(query):
        fields = {"query": query, "time": loop.clock.now() + 0.5}
        answer = urllib3.request("GET", f"{prometheus}/api/v1/query", fields=fields).json()
        return [float(each["value"][1]) for each in answer["data"]["result"]]

    pool = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")], limits={"cpu": 20})
    loop.start(cluster(otlp={"endpoint": f"{prometheus}/api/v1/otlp/v1/metrics"}), pool)
    loop.apply(daemon_set("agent", "100m"))
    loop.submit(deployment("web", 2, "700m"), deployment("huge", 1, "900"), pending=3)
    loop.settle(lambda: len(loop.running()) == 3 and loop.claims_settled(), tick=["provision"])
    (old,) = loop.alive()
    push()

    own = 'job="karpenter", cluster="test", nodepool="default"'
    assert ask(f'100 * karpenter_nodepools_usage{{{own}, resource_type="cpu"}} / karpenter_nodepools_limit') == [10]
    assert ask(f'count(karpenter_nodes_allocatable{{{own}, capacity_type="spot", resource_type="cpu"}})') == [1]
    assert ask('sum(karpenter_nodes_total_pod_requests{resource_type="cpu"})') == [1.5]
    assert ask('sum(karpenter_nodes_total_daemon_requests{resource_type="cpu"})') == [0.1]
    assert ask('karpenter_cluster_utilization_percent{resource_type="cpu"}') == [pytest.approx(100 * 1.5 / 1.93)]
    assert ask(f"karpenter_nodepools_cost_total{{{own}}}") == [pytest.approx(old.price)]
    assert ask(f'karpenter_nodepools_allowed_disruptions{{{own}, reason="Drifted"}}') == [1]
    assert ask("karpenter_cluster_state_node_count") == ask("karpenter_scheduler_unschedulable_pods_count") == [1]

    loop.box.warn_spot(old.instance_id)
    loop.settle(lambda: old.ended_at and len(loop.running()) == 3 and len(loop.kube.nodes()) == 1, tick=["provision"])
    push()

    assert ask(f'karpenter_nodes_allocatable{{node_name="{old.hostname}"}}') == []
    assert ask('count(karpenter_nodes_allocatable{resource_type="cpu"})') == [1]
    assert ask(f"sum(karpenter_nodeclaims_created_total{{{own}}})") == ask("sum(karpenter_nodes_created_total)") == [2]
    assert ask(f'karpenter_nodeclaims_disrupted_total{{{own}, reason="spot_interrupted", capacity_type="spot"}}') == [1]
    assert ask("karpenter_nodeclaims_terminated_total") == ask("karpenter_nodes_terminated_total") == [1]
    assert ask('karpenter_interruption_received_messages_total{message_type="spot_interrupted"}') == [1]
