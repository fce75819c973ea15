"""What real nodes and their DaemonSet pods show corrects the prediction for the next node."""

import pytest
from msgspec.structs import replace

from joiner.model import late_labels
from tests.documents import FAMILY, daemon_set, deployment, needs, node, node_pool, plan_of, pod, snapshot_of, types_in

C7I = node_pool(requirements=[needs(FAMILY, "In", "c7i")])
CORDONED = {"unschedulable": True}
SCANNED = {"scan": "on"}
SCANNER = daemon_set("scanner", "1", nodeSelector=SCANNED)
WEB = deployment("web", 1, "1700m")  # fits a large only if nothing else runs there
LAST_WEEK = "2027-01-08T07:00:00Z"
YESTERDAY = "2027-01-14T07:00:00Z"
JUST_NOW = "2027-01-15T07:58:00Z"


def agent_pod(name, cpu, created):
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "1", "controller": True}
    return pod(name, cpu, nodeName="old", metadata={"ownerReferences": [owner], "creationTimestamp": created})


def full_node(name, instance_type="c7i.large", created=YESTERDAY, labels=None):
    return node(name, instance_type, created=created, labels=labels, spec=CORDONED)


@pytest.mark.parametrize(
    ("template", "older", "newest", "expected"),
    [("10m", "10m", "1", "c7i.xlarge"), ("10m", "1", "10m", "c7i.large"), ("1", "10m", "10m", "c7i.xlarge")],
)
def test_a_daemon_set_is_as_large_as_its_template_or_its_newest_pod(template, older, newest, expected):
    pods = [agent_pod("a", newest, YESTERDAY), agent_pod("b", older, LAST_WEEK)]

    plan = plan_of(C7I, daemon_set("agent", template), full_node("old"), *pods, WEB)

    assert types_in(plan) == [expected]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([full_node("a", labels=SCANNED)], "c7i.xlarge"),
        ([full_node("a", labels=SCANNED), full_node("b", created=JUST_NOW)], "c7i.xlarge"),
        ([full_node("a"), full_node("b"), full_node("c", created=JUST_NOW, labels=SCANNED)], "c7i.xlarge"),
        ([full_node("a", "m7i.large", labels=SCANNED)], "c7i.xlarge"),
        ([full_node("a", "m7i.large", labels=SCANNED), full_node("b")], "c7i.large"),
        ([full_node("a", "g5.xlarge", labels=SCANNED)], "c7i.large"),
        ([full_node("a", created=LAST_WEEK, labels=SCANNED), full_node("b")], "c7i.large"),
        ([*(full_node(name, created=LAST_WEEK) for name in "ab"), full_node("c", labels=SCANNED)], "c7i.large"),
        ([node("a", pool="other", labels=SCANNED, spec=CORDONED)], "c7i.large"),
    ],
    ids=[
        *("every node", "not yet the youngest", "only the newest", "another family", "not this family"),
        *("only GPU nodes", "no longer", "one by hand", "another pool"),
    ],
)
def test_a_daemon_set_on_a_late_label_is_expected_where_alike_nodes_get_the_label(nodes, expected):
    assert types_in(plan_of(C7I, SCANNER, *nodes, WEB)) == [expected]


def stored_labels(records, *documents):
    snapshot = snapshot_of(C7I, *documents)
    return late_labels.records_to_keep(replace(snapshot, state=replace(snapshot.state, seen_labels=tuple(records))))


def test_only_a_young_nodes_late_labels_are_stored():
    labels = SCANNED | {"selected-by": "nothing"}

    (record,) = stored_labels([], SCANNER, full_node("a", created=JUST_NOW, labels=labels))

    assert (record.id, record.labels) == ("default/c7i", SCANNED)
    assert stored_labels([], SCANNER, full_node("a", labels=labels)) == []


@pytest.mark.parametrize(
    ("documents", "is_kept"),
    [
        ([SCANNER], True),
        ([SCANNER, full_node("older", created=LAST_WEEK)], True),
        ([SCANNER, full_node("too-young", created=JUST_NOW)], True),
        ([SCANNER, full_node("newer", "m7i.large", created="2027-01-15T07:00:00Z")], True),
        ([SCANNER, full_node("newer", created="2027-01-15T07:00:00Z")], False),
        ([], False),
    ],
    ids=["no node", "an older node", "a young node", "another family", "a newer node", "no DaemonSet"],
)
def test_stored_labels_are_kept_until_a_newer_node_goes_without_them(documents, is_kept):
    (record,) = stored_labels([], SCANNER, full_node("a", created=JUST_NOW, labels=SCANNED))
    record = replace(record, node_ready_at=record.node_ready_at - 12 * 3600)

    assert stored_labels([record], *documents) == ([record] if is_kept else [])


def test_an_old_node_that_never_got_the_label_keeps_its_room():
    predicted = {FAMILY: "c7i"}
    nodes = [node("plain", "c7i.large", created=LAST_WEEK, labels=predicted), full_node("new", labels=SCANNED)]

    plan = plan_of(C7I, SCANNER, *nodes, WEB)

    assert (plan.launch, [placement.node for placement in plan.place]) == ((), ["plain"])


def test_a_label_that_joiner_sets_itself_is_not_learned():
    in_one_family = daemon_set("scanner", "1", nodeSelector={FAMILY: "m7i"})
    nodes = [full_node("a", "m7i.large", labels={FAMILY: "m7i"})]

    (observed,) = snapshot_of(C7I, in_one_family, *nodes).daemon_sets

    assert len(observed.shape.node_affinity) == 1


@pytest.mark.parametrize(
    ("key", "created", "is_awaited"),
    [
        ("node.cilium.io/agent-not-ready", JUST_NOW, True),
        ("cni.istio.io/not-ready", JUST_NOW, True),
        ("efs.csi.aws.com/agent-not-ready", JUST_NOW, True),
        ("readiness.k8s.io/network", JUST_NOW, True),
        ("readiness.k8s.io/network", YESTERDAY, False),
        ("example.com/quarantine", JUST_NOW, False),
    ],
)
def test_a_young_node_with_a_passing_taint_is_waited_for(key, created, is_awaited):
    tainted = node("new", created=created, spec={"taints": [{"key": key, "effect": "NoSchedule"}]})

    plan = plan_of(node_pool(), tainted, WEB)

    assert (not plan.launch, not plan.commands) == (is_awaited, is_awaited)
