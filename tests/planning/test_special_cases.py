"""A reason's rules and a pool's policies are each resolved in one place. These tests find a special case elsewhere."""

import ast
from pathlib import Path

import pytest

import joiner

LAYER = Path(joiner.__file__).parent
CORE = sorted(path for folder in ("planning", "workflows") for path in (LAYER / folder).rglob("*.py"))
POOL_SETTINGS = {"sleeps", "mode_of", "pool_modes", "unmanaged_pools", "replicas", "pool_limits", "reason_for_pool"}
MAY_READ_POOL_SETTINGS = {
    "planning/policy_status.py",  # describes the settings to the user
    "workflows/observe/snapshot.py",  # finds the unmanaged pools
    "workflows/disruption/drain.py",  # has no snapshot, and reads the pauses before each step
    "workflows/disruption/eviction.py",  # reads them again in a long run of evictions
}


def is_reason(node):
    """Whether the expression is a member of Reason, or a collection with one in it."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_reason, node.elts))
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "Reason"


def reason_tests(source):
    tests = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.MatchValue)]
    return [ast.unparse(test) for test in tests if any(map(is_reason, ast.iter_child_nodes(test)))]


def settings_read(source):
    return {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)} & POOL_SETTINGS


@pytest.mark.parametrize("source", ["x.reason is Reason.ASLEEP", "reason in (Reason.EMPTY, Reason.DRIFTED)"])
def test_a_comparison_with_a_reason_is_found(source):
    assert reason_tests(source) == [source]


def test_no_code_asks_which_reason_a_disruption_has():
    found = {str(path.relative_to(LAYER)): reason_tests(path.read_text()) for path in LAYER.rglob("*.py")}

    assert {name: tests for name, tests in found.items() if tests} == {}


def test_the_planner_and_the_workflows_read_a_pools_status_and_not_its_settings():
    readers = {str(path.relative_to(LAYER)) for path in CORE if settings_read(path.read_text())}

    assert readers == MAY_READ_POOL_SETTINGS
