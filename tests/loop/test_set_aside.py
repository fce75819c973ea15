"""Rule 13, with objects that the real API server accepts."""

import hashlib
import json
import sys

from joiner.kube import api, wire
from joiner.kube.parsing import parse_page
from joiner.model.k8s import stored_shapes
from joiner.planning import planner
from joiner.planning.disruption import selection
from joiner.state import bucket
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    HOSTNAME,
    affinity_for,
    consolidating,
    container,
    daemon_set,
    deployment,
    mounting,
    needs,
    node_pool,
    pod,
    pod_budget,
    pod_term,
    preferred,
    storage_class,
    volume_claim,
)
from tests.planning.test_rejected_removals import remove_every_node


def test_odd_pods_and_budgets_stop_neither_provision_nor_consolidate(loop):
    loop.start(consolidating())
    loop.run_fleet(deployment("keep", 1, "1800m", annotations={"karpenter.sh/do-not-disrupt": "123456789h"}), pods=1)
    hosts = [hashlib.sha256(str(number).encode()).hexdigest()[:60] for number in range(8000)]
    loop.submit(
        pod("exponent", memory="3e150"),
        pod("sum", containers=[container("1", "5Ei", name=name) for name in "abc"]),
        pod("wordy", affinity=affinity_for([needs(HOSTNAME, "NotIn", *hosts)])),
        pod_budget("keep", minAvailable="0" * 40 + "5%"),
        deployment("web", 1, "1800m"),
        pending=4,
    )

    loop.box.tick("provision", "consolidate")

    assert len(loop.launched()) == 2
    assert {each["involvedObject"]["name"] for each in loop.events("FailedScheduling")} == {"exponent", "sum", "wordy"}
    assert [each["involvedObject"]["name"] for each in loop.events("SetAside")] == ["wordy"]


def test_a_daemon_set_that_no_node_could_hold_stops_no_launch_and_gets_an_event(loop):
    loop.start(consolidating())
    loop.apply(daemon_set("typo", memory="4Ei"))

    loop.submit(deployment("web", 1, "1800m"), pending=1)
    for _ in range(3):
        loop.minute()

    assert (len(loop.running()), len(loop.launched()), loop.tainted()) == (1, 1, [])
    (event,) = loop.events("SetAside")
    assert (event["involvedObject"]["kind"], event["involvedObject"]["name"]) == ("DaemonSet", "typo")
    assert "new nodes keep no room for it" in event["message"]


def test_a_reclaimed_spot_node_is_replaced_beside_odd_pods(loop):
    loop.start(node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")]))
    loop.run_fleet(deployment("web", 1, "1800m"), pods=1)
    nowhere = {"nodeSelector": {"no": "such-node"}}
    hosts = [hashlib.sha256(str(number).encode()).hexdigest()[:60] for number in range(8000)]
    loop.submit(
        pod("exponent", memory="1e102", **nowhere),
        pod("digits", extended={"memory": "1" * 31}, **nowhere),
        pod("sum", containers=[container("1", "4Ei", name=name) for name in "ab"]),
        pod("wordy", affinity=affinity_for([needs(HOSTNAME, "NotIn", *hosts)])),
        pending=4,
    )
    (reclaimed,) = loop.launched()

    loop.box.warn_spot(reclaimed.instance_id)
    loop.box.deliver()
    loop.box.tick("provision")

    assert len(loop.launched()) == 2


def test_a_budget_and_a_protection_of_any_length_are_honoured(loop):
    loop.start(consolidating())
    loop.run_fleet(deployment("keep", 1, annotations={"karpenter.sh/do-not-disrupt": "99999999h"}), pods=1)
    loop.apply(pod_budget("other", maxUnavailable="0" * 22 + "1%"))

    loop.box.tick("consolidate")

    (explanation,) = bucket.read_explanations(loop.box.aws, loop.lambdas.settings.bucket).nodes
    assert (explanation.code, loop.events("SetAside")) == ("DoNotDisrupt", [])


def test_a_pod_with_deeply_nested_managed_fields_gets_its_node(loop):
    """Too deep for Python's JSON library at its usual recursion limit, which the test lifts while it sends the pod."""
    loop.start()
    fields = {}
    for _ in range(3000):
        fields = {"f:a": fields}
    entry = {"manager": "x", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": fields}
    usual_limit = sys.getrecursionlimit()
    try:
        sys.setrecursionlimit(20_000)
        loop.submit(pod("deep", metadata={"managedFields": [entry]}), pending=1)
        sys.setrecursionlimit(usual_limit)
        assert loop.kube.transport.request("GET", api.PODS).count(b'"f:a"') == 3000

        loop.box.tick("provision", "consolidate")
    finally:
        sys.setrecursionlimit(usual_limit)
        loop.kube.transport.request("DELETE", "/api/v1/namespaces/default/pods/deep")

    assert len(loop.launched()) == 1


def test_unreadable_storage_and_namespaces_are_reported_and_stop_no_other_pod(loop, monkeypatch):
    """Today's API server stores no such object, so its answers are damaged on the way."""

    def parse_damaged_page(body, item_type):
        page = json.loads(body)
        if item_type in (wire.VolumeClaim, wire.StorageClass, wire.Namespace):
            for item in page["items"]:
                if item["metadata"]["name"] in ("data", "disks", "kube-public"):
                    item["metadata"]["labels"] = 5
        return parse_page(json.dumps(page).encode(), item_type)

    loop.start()
    loop.apply(storage_class("disks"), volume_claim("data", "disks"))
    loop.submit(pod("stateful", volumes=mounting("data")), pod("plain"), pending=2)
    monkeypatch.setattr(api, "parse_page", parse_damaged_page)

    loop.box.tick("provision", "consolidate")

    assert len(loop.launched()) == 1
    assert [each["involvedObject"]["name"] for each in loop.events("FailedScheduling")] == ["stateful"]
    assert {(each["involvedObject"]["kind"], each["involvedObject"]["name"]) for each in loop.events("SetAside")} == {
        ("PersistentVolumeClaim", "data"),
        ("StorageClass", "disks"),
        ("Namespace", "kube-public"),
    }


def test_a_removal_that_fails_validation_is_reported_and_its_node_stays(loop, monkeypatch):
    loop.start(consolidating())
    loop.run_fleet(deployment("keep", 1, annotations={"karpenter.sh/do-not-disrupt": "true"}), pods=1)
    monkeypatch.setattr(planner, "select", selection.select)
    monkeypatch.setattr(selection, "METHODS", (remove_every_node, *selection.METHODS))

    loop.box.tick("consolidate")

    (event,) = loop.events("SetAside")
    assert (event["involvedObject"]["kind"], "is not empty" in event["message"], loop.reasons()) == ("Node", True, [])


def test_730_small_pods_of_different_workloads_get_one_node(loop):
    def preview(name):
        own = {"app.kubernetes.io/instance": name, "app.kubernetes.io/name": "api", "app.kubernetes.io/part-of": "shop"}
        apart = preferred("podAntiAffinity", {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": own}})
        return pod(name, "50m", "128Mi", metadata={"labels": own}, affinity=apart)

    loop.start(node_pool(requirements=[needs(FAMILY, "In", "c7i")]), types=("c7i.16xlarge",))
    loop.submit(*(preview(f"preview-{number}") for number in range(730)), pending=730)

    loop.box.tick("provision", "provision")

    (claim,) = loop.box.state().claims
    assert (len(loop.launched()), len(claim.shapes)) == (1, 730)


def test_an_unreadable_pod_is_reported_and_keeps_its_node(loop):
    loop.start(consolidating())
    loop.run_fleet(deployment("odd", 1), deployment("large", 1, "12"), pods=2)
    (name,) = (each["metadata"]["name"] for each in loop.ready("odd"))
    loop.kube.patch(f"/api/v1/namespaces/default/pods/{name}/status", {"status": {"startTime": "0000-06-01T00:00:00Z"}})

    loop.empty("large")
    loop.box.tick("provision", "consolidate")

    (event,) = loop.events("SetAside")
    assert (event["involvedObject"]["name"], "status.startTime" in event["message"]) == (name, True)
    assert any("ObjectsSetAside" in str(line) for line in loop.lambdas.output)
    assert (loop.reasons(), len(loop.launched())) == ([], 1)


def test_a_node_joins_whatever_label_value_a_pod_prefers(loop):
    loop.start(node_pool(requirements=[needs("example.com/team", "Exists")]))
    wish = preferred("nodeAffinity", {"matchExpressions": [needs("example.com/team", "In", "red --v=9")]})

    loop.run_fleet(deployment("odd", 1, affinity=wish), pods=1)

    assert b"--v=9" not in loop.launched()[0].user_data


def test_a_node_claim_remembers_more_shapes_than_an_item_holds_as_text(loop):
    loop.start(node_pool(requirements=[needs(FAMILY, "In", "c7i")]))
    apps = [f"{'service-' * 6}{number}" for number in range(60)]
    terms = [[pod_term(f"{app}-{other}") for other in range(40)] for app in apps]
    pods = [
        pod(app, "50m", "64Mi", affinity=preferred("podAntiAffinity", *own))
        for app, own in zip(apps, terms, strict=True)
    ]
    loop.submit(*pods, pending=60)

    loop.box.tick("provision")
    launched = len(loop.launched())
    loop.box.tick("provision", "provision")

    claims = loop.box.state().claims
    assert not all(stored_shapes.fit_uncompressed(claim.shapes) for claim in claims)
    assert (sum(len(claim.shapes) for claim in claims), len(loop.launched())) == (60, launched)
