import json

import yaml

from joiner_sandbox.kube_client import path_of
from tests import karpenter
from tests.documents import SMALL_CATALOG, consolidating, deployment
from tests.stacks import ROOT


def test_savings_reads_a_cluster_with_the_documented_read_only_role_at_the_prices_of_joiner_catalog(
    loop, command, tmp_path
):
    loop.start()
    loop.run_fleet(deployment("web", 1, "7"), pods=1)
    (theirs,) = karpenter.take_over(loop, consolidating())
    loop.apply(deployment("small", 1))
    loop.await_scheduler()
    loop.rescale(web=0)
    role = yaml.safe_load((ROOT / "examples/savings-role.yaml").read_text())
    binding = role | {
        "kind": "ClusterRoleBinding",
        "subjects": [{"kind": "User", "name": "system:serviceaccount:default:default"}],
    }
    binding["roleRef"] = {"kind": "ClusterRole", "name": role["metadata"]["name"]}
    del binding["rules"]
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    config = json.loads(loop.box.plane.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = loop.kube.call(
        "POST", "/api/v1/namespaces/default/serviceaccounts/default/token", request
    )["status"]["token"]
    (kubeconfig := tmp_path / "config").write_text(json.dumps(config))
    (prices := tmp_path / "prices.csv").write_text(command("catalog").stdout)
    arguments = ("savings", "--kubeconfig", str(kubeconfig), "--catalog", str(prices), "-o", "json")

    refused = command(*arguments)
    granted = loop.apply(role, binding)
    try:
        report = json.loads(loop.wait(lambda: command(*arguments).stdout))
    finally:
        for each in granted:
            loop.kube.call("DELETE", path_of(each))

    assert (refused.exit_code, "(403)" in refused.stderr) == (1, True)
    assert len(prices.read_text().splitlines()) == len(SMALL_CATALOG) + 1
    assert (report["hourlyCost"]["now"], report["illustrativePrices"]) == (theirs.offering.price, False)
    assert [(each["pool"], each["instanceType"]) for each in report["after"]] == [("default", "c7i.large")]
