"""Rule 13, with objects that the real API server accepts."""

import hashlib

from joiner.model.k8s import stored_shapes
from tests.documents import (
    FAMILY,
    HOSTNAME,
    affinity_for,
    consolidating,
    container,
    deployment,
    needs,
    node_pool,
    pod,
    pod_budget,
    pod_term,
    preferred,
)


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
