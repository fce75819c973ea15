import gc
import os
from unittest import mock

import pytest
from hypothesis import settings

from joiner_sandbox import environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Before anything builds a client: no test may reach a real account, whatever the caller's shell holds.
for name in environment.overriding_names():
    del os.environ[name]
os.environ.update(environment.variables())
os.environ.update(CDK_DISABLE_CLI_TELEMETRY="true", JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION="1")

pytest.register_assert_rewrite("tests.documents", "tests.harness", "tests.invariants", "tests.faults.scenarios")


@pytest.fixture(autouse=True)
def strict_plans(monkeypatch):
    """Makes a fault in a plan fail the test. In production it only costs the pods or nodes at fault."""
    from joiner.planning import planner
    from joiner.planning.disruption.selection import select_or_raise
    from joiner.planning.validation.launches import validate_launches

    monkeypatch.setattr(planner, "without_faults", validate_launches)
    monkeypatch.setattr(planner, "select", select_or_raise)


@pytest.fixture(scope="session")
def shared_sandbox():
    from joiner_sandbox import sandbox

    with sandbox.running(skips_sleep=True) as box:
        # moto and botocore hold millions of objects, which the collector would otherwise walk again and again.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        yield box


@pytest.fixture(scope="session")
def assembly():
    from tests import stacks

    return stacks.assembly()


@pytest.fixture(scope="session")
def policies(assembly):
    """The synthesized IAM policies, against which every AWS call of every test on the sandbox is checked."""
    from tests.iam import Policies

    return Policies(assembly)


@pytest.fixture(scope="session")
def shadow_policies(assembly):
    from tests.iam import Policies

    return Policies(assembly, "shadow")


@pytest.fixture
def command(loop):
    """Runs `joiner` against the sandbox."""
    from typer.testing import CliRunner

    from joiner_cli import deployed, main

    with mock.patch.object(deployed, "SystemClock", return_value=loop.clock):
        yield lambda *arguments: CliRunner().invoke(main.app, arguments, catch_exceptions=False)


@pytest.fixture
def loop(shared_sandbox, policies, shadow_policies):
    from tests.harness import Loop

    harness, denied = Loop(shared_sandbox), set()

    def check_rights(call):
        in_force = shadow_policies if harness.lambdas.settings.shadow else policies
        denied.update(in_force.denials(call, shared_sandbox))

    harness.lambdas.on_call = check_rights
    yield harness
    harness.reset()
    assert denied == set()
