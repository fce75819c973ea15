import pytest

from tests.documents import NOW, node, node_pool, plan_of, pod

PROTECTED = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}
DAEMON = {"ownerReferences": [{"kind": "DaemonSet", "name": "agent"}]}
HOUR = 3600


def test_daemon_static_and_finished_pods_leave_a_node_empty():
    pods = [
        pod("daemon", nodeName="one", metadata=DAEMON),
        pod("static", nodeName="one", metadata={"annotations": {"kubernetes.io/config.mirror": "x"}}),
        pod("done", nodeName="one", status={"phase": "Succeeded"}),
    ]

    assert [(each.node, each.reason) for each in plan_of(node_pool(), node("one"), *pods).remove] == [("one", "Empty")]


@pytest.mark.parametrize(
    ("documents", "code"),
    [
        ([node_pool(), node("one"), pod("a", nodeName="one")], "NotEmpty"),
        (
            [
                node_pool(),
                node("one"),
                pod("a", nodeName="one", metadata={"deletionTimestamp": "2027-01-15T08:10:00Z"}),
            ],
            "NotEmpty",
        ),
        ([node_pool(), node("one"), pod("pending")], "Nominated"),
        ([node_pool(), node("one", metadata=PROTECTED)], "DoNotDisrupt"),
        ([node_pool(), node("one"), pod("daemon", nodeName="one", metadata=DAEMON | PROTECTED)], "DoNotDisrupt"),
        ([node("one", pool="removed")], "UnknownPool"),
        ([node_pool(disruption={"consolidateAfter": "Never"}), node("one")], "ConsolidationOff"),
        ([node_pool(disruption={"consolidateAfter": "61m"}), node("one")], "ConsolidateAfter"),
        (
            [
                node_pool(),
                node("one"),
                pod("job", nodeName="one", status={"phase": "Succeeded", "startTime": "2027-01-15T07:59:50Z"}),
            ],
            "ConsolidateAfter",
        ),
        ([node_pool(disruption={"budgets": [{"nodes": "0"}]}), node("one")], "Budget"),
    ],
)
def test_a_node_that_stays_says_why(documents, code):
    plan = plan_of(*documents)

    assert ([each.code for each in plan.blocked], plan.remove) == ([code], ())


NIGHTLY = {"nodes": "0", "schedule": "0 22 * * *", "duration": "4h"}


@pytest.mark.parametrize(
    ("budgets", "hours_after_eight", "removed"),
    [
        ([{"nodes": "10%"}], 0, 2),
        ([{"nodes": "20%"}, {"nodes": "3"}], 0, 3),
        ([{"nodes": "1", "reasons": ["Drifted"]}], 0, 19),
        ([NIGHTLY], 13.99, 19),
        ([NIGHTLY], 14, 0),
        ([NIGHTLY], 17.99, 0),
        ([NIGHTLY], 18, 19),
    ],
)
def test_the_smallest_active_budget_caps_removals(budgets, hours_after_eight, removed):
    nodes = [node(f"n{index}") for index in range(19)]

    plan = plan_of(node_pool(disruption={"budgets": budgets}), *nodes, now=NOW + hours_after_eight * HOUR)

    assert len(plan.remove) == removed


def test_a_node_that_is_not_ready_uses_up_budget():
    broken = node("broken", status={"conditions": [{"type": "Ready", "status": "Unknown"}]})

    plan = plan_of(
        node_pool(disruption={"budgets": [{"nodes": "1"}]}), broken, pod("a", nodeName="broken"), node("one")
    )

    assert plan.remove == ()


def test_a_pool_whose_template_says_do_not_disrupt_keeps_its_nodes():
    pool = node_pool()
    pool["spec"]["template"]["metadata"] |= PROTECTED

    assert [each.code for each in plan_of(pool, node("one")).blocked] == ["DoNotDisrupt"]
