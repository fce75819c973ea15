"""The factory that Lambda uses, which the sandbox replaces. It runs in a process of its own for that reason."""

import json
import os
import subprocess
import sys

import pytest

INVOKE = """
import sys, types
from joiner_functions.{function} import handler
handler({{}}, types.SimpleNamespace(aws_request_id="request-1", get_remaining_time_in_millis=lambda: 1000))
sys.exit("numpy" in sys.modules)
"""
SETTINGS = ("CLUSTER", "TABLE", "BUCKET", "BUS", "CONFIG_BUCKET", "CONFIG_KEY", "PROFILE_PREFIX")


@pytest.mark.parametrize("function", ["watch", "audit"])
def test_a_trigger_starts_from_its_environment_without_the_planner_and_writes_a_log_line_and_a_metric(function):
    variables = os.environ | {f"JOINER_{name}": "prod" for name in SETTINGS} | {"JOINER_SHADOW": "false"}

    result = subprocess.run(
        [sys.executable, "-c", INVOKE.format(function=function)], env=variables, capture_output=True, check=True
    )

    log, metrics = map(json.loads, result.stdout.splitlines())
    assert (log["message"], log["service"], log["request_id"]) == ("Malformed event", function, "request-1")
    (directive,) = metrics["_aws"]["CloudWatchMetrics"]
    assert (directive["Namespace"], directive["Dimensions"]) == ("Joiner", [["Cluster"]])
    assert (metrics["Cluster"], metrics["MalformedEvents"]) == ("prod", [1])
