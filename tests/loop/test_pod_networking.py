"""The VPC CNI's modes, with a stand-in CNI that starts no pod for which it has no address."""

import json
from pathlib import Path

import pytest
import yaml

from tests.documents import (
    aws_node,
    cluster,
    daemon_set,
    deployment,
    karpenter_controller,
    needs,
    node_class,
    node_pool,
)

POD_ENI = "vpc.amazonaws.com/pod-eni"
SMALL = node_pool(requirements=[needs("node.kubernetes.io/instance-type", "In", "m7i.large")])
KUBE_PROXY = daemon_set("kube-proxy", "10m", "10Mi", hostNetwork=True, tolerations=[{"operator": "Exists"}])
CUSTOM_NETWORKING = aws_node(AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG="true")


def pods_of(loop, app):
    return [pod for pod in loop.kube.pods() if pod["metadata"]["labels"]["app"] == app]


def settings_findings(command, folder):
    findings = json.loads(command("doctor", str(folder), "-o", "json").stdout)["checks"]
    return [(each["status"], each["fix"]) for each in findings if each["check"] == "settings"]


def test_pods_with_a_security_group_run_on_nodes_with_enough_branch_interfaces(loop):
    loop.start(cluster(reservedENIs=1), SMALL)
    loop.apply(aws_node(ENABLE_POD_ENI="true"))

    loop.submit(deployment("billing", 10, "10m", "10Mi", {POD_ENI: "1"}), pending=10)
    loop.settle(lambda: len(loop.ready("billing")) == 10, tick=["provision"])

    assert [node["status"]["allocatable"][POD_ENI] for node in loop.kube.nodes()] == ["9", "9"]


@pytest.mark.parametrize(("reserved", "nodes", "running"), [(1, 2, 27), (0, 1, 18)])
def test_a_full_node_under_custom_networking_starts_every_pod_only_with_an_interface_reserved(
    loop, reserved, nodes, running
):
    loop.start(cluster(reservedENIs=reserved, placement="bind"), SMALL)
    loop.apply(CUSTOM_NETWORKING, KUBE_PROXY)

    loop.submit(deployment("tiny", 27, "10m", "10Mi"), pending=27)
    loop.settle(lambda: all(pod["spec"].get("nodeName") for pod in pods_of(loop, "tiny")), tick=["provision"])
    loop.wait(lambda: len(loop.ready("tiny")) == running)

    homes = [pod["spec"]["nodeName"] for pod in loop.ready("tiny")]
    assert (len(loop.launched()), max(map(homes.count, homes))) == (nodes, 18)


def test_init_reads_the_add_ons_and_doctor_fails_once_they_disagree(loop, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop.start()
    loop.apply(CUSTOM_NETWORKING, karpenter_controller(PREFERENCE_POLICY="Ignore"))
    folder = Path("clusters/test")

    command("init", "test")
    spec = yaml.safe_load((folder / "cluster.yaml").read_text())["spec"]
    assert (spec["reservedENIs"], spec["preferencePolicy"]) == (1, "Ignore")
    assert settings_findings(command, folder) == [("ok", "")]

    prefixes = aws_node(ENABLE_PREFIX_DELEGATION="true")
    loop.kube.patch("/apis/apps/v1/namespaces/kube-system/daemonsets/aws-node", {"spec": prefixes["spec"]})
    assert settings_findings(command, folder) == [
        ("failed", "set prefixDelegation: true in the Cluster, and deploy"),
        ("failed", "set reservedENIs: 0 in the Cluster, and deploy"),
    ]


def test_doctor_warns_of_a_max_pods_beyond_a_types_addresses(loop, command, tmp_path):
    loop.start()
    loop.apply(aws_node())
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all([cluster(), SMALL, node_class(kubelet={"maxPods": 110})]))

    assert settings_findings(command, tmp_path) == [("warning", "remove maxPods, or allow only larger types")]
