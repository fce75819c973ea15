"""A removal that fails validation keeps its node, and costs no other removal."""

import pytest
from msgspec.structs import replace

from joiner.model.plan import Plan
from joiner.model.records.reasons import Reason
from joiner.planning import planner
from joiner.planning.disruption import selection
from joiner.planning.validation.launches import PlanRejectedError
from tests.documents import consolidating, node, plan_of, pod

CLUSTER = (consolidating(), node("busy"), pod("a", "3", nodeName="busy"), node("idle"))


def remove_every_node(state, most=None):
    """A faulty method, which takes every node to be empty."""
    nodes = state.eligible()[:most]
    removals = [each.removal(Reason.EMPTY) for each in nodes]
    scenario = state.what_if.scenario_without([])
    return [state.accept(removals, scenario, Plan(lower_bound=0))] if nodes else []


def forget_pods(state):
    """A faulty method, whose plan leaves out the pods that it evicts."""
    nodes = state.eligible()
    scenario, plan = state.what_if.without(nodes)
    removals = [each.removal(Reason.UNDERUTILIZED) for each in nodes]
    return [state.accept(removals, scenario, replace(plan, launch=()))]


@pytest.fixture
def as_in_production(monkeypatch):
    monkeypatch.setattr(planner, "select", selection.select)


@pytest.mark.usefixtures("as_in_production")
@pytest.mark.parametrize(("method", "fault"), [(remove_every_node, "is not empty"), (forget_pods, "missing from")])
def test_only_the_node_at_fault_stays(monkeypatch, method, fault):
    monkeypatch.setattr(selection, "METHODS", (method,))

    plan = plan_of(*CLUSTER)

    (blocked,) = plan.blocked
    assert ([each.node for each in plan.remove], blocked.node, blocked.code) == (["idle"], "busy", "FailedValidation")
    assert fault in blocked.reason


@pytest.mark.usefixtures("as_in_production")
def test_a_fault_that_every_node_has_ends_the_attempts(monkeypatch):
    monkeypatch.setattr(selection, "METHODS", (lambda state: remove_every_node(state, most=1), *selection.METHODS))
    names = [f"n{number}" for number in range(12)]

    plan = plan_of(consolidating(), *map(node, names), *(pod(name, nodeName=name) for name in names))

    assert plan.commands == ()
    assert sorted(each.code for each in plan.blocked) == ["FailedValidation"] * 10 + ["NotTried"] * 2


@pytest.mark.parametrize("method", [remove_every_node, forget_pods])
def test_any_other_test_would_fail_on_such_a_fault(monkeypatch, method):
    monkeypatch.setattr(selection, "METHODS", (method,))

    with pytest.raises(PlanRejectedError):
        plan_of(*CLUSTER)
