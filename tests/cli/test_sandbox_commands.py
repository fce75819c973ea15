"""The demo and the sandbox, run as a user runs them."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from joiner_sandbox import samples

JOINER = str(Path(sys.executable).with_name("joiner"))
WORKLOADS = Path(__file__).parents[2] / "examples/workloads.yaml"


def eventually(condition):
    deadline = time.monotonic() + 120  # only ever reached by a failing test
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result


def processes_using(folder):
    listing = subprocess.run(
        ["ps", "-eww", "-o", "pgid=,stat=,args="], capture_output=True, text=True, check=True
    ).stdout
    return [line.split(None, 2) for line in listing.splitlines() if line.split()[1][0] != "Z" and str(folder) in line]


@contextlib.contextmanager
def started(folder, *arguments):
    variables = os.environ | {"TMPDIR": str(folder), "AWS_PROFILE": "production"}
    with subprocess.Popen(
        [JOINER, *arguments], env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_ends_cleanly(process, folder, how):
    group = int(eventually(lambda: processes_using(folder))[0][0])
    process.send_signal(how)
    process.wait(60)

    def group_is_gone():
        listing = subprocess.run(["ps", "-e", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
        return not [
            line for line in listing.splitlines() if int(line.split()[0]) == group and line.split()[1][0] != "Z"
        ]

    eventually(group_is_gone)
    assert list(folder.iterdir()) == []


def test_the_demo_shows_the_whole_loop_and_ends_with_cost_and_timings(tmp_path, tmp_path_factory):
    page = tmp_path_factory.mktemp("demo") / "savings.html"
    with started(tmp_path, "demo", "--html", page) as demo:
        output = demo.communicate(timeout=600)[0]

    assert demo.returncode == 0
    story = [
        *("finds pods unschedulable", "Pods Unschedulable", "in DynamoDB", "CreateFleet launches", "AL2023 user data"),
        *("runs all 60 pods", "Spot Instance Interruption Warning", "Eviction API", "gone (SpotInterruption)"),
        *("gone (Empty)", "illustrative prices", "The whole demo"),
    ]
    assert [part for part in story if part not in output] == []
    assert re.search(r"has bound [1-9]\d* of them itself", output)
    assert re.findall(r"s  \w+ +warning: .*", output) == []
    assert output.splitlines()[-1].startswith("The whole demo")
    costs = [float(cost) for cost in re.findall(r"^(?:scale-up|shrinking) +\d+ +\d+ +([\d.]+)", output, re.MULTILINE)]
    assert re.search(r"illustrative prices.*Joiner would save \$[1-9]", page.read_text(), re.DOTALL)
    assert costs[0] > costs[1] > 0
    assert processes_using(tmp_path) == list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_demo_stopped_while_starting_leaves_nothing_behind(tmp_path, how):
    with started(tmp_path, "demo") as demo:
        eventually(lambda: list(tmp_path.glob("*/kube-apiserver.log")))
        assert_ends_cleanly(demo, tmp_path, how)


def test_a_user_drives_the_sandbox_with_kubectl_and_ctrl_c_ends_it(tmp_path, tmp_path_factory):
    pools = Path(shutil.copy(samples.POOLS, tmp_path_factory.mktemp("pools")))
    with started(tmp_path, "sandbox", pools) as sandbox:
        script = ""
        while "export PATH" not in script:
            line = sandbox.stdout.readline()
            assert line
            script += line

        def kubectl(arguments):
            return subprocess.run(
                ["sh", "-c", f"{script}kubectl --cache-dir '' {arguments}"], capture_output=True, text=True, check=True
            ).stdout

        def nodes_in_use():
            pods = json.loads(kubectl("get pods -o json"))["items"]
            return (
                len(pods) == 21
                and all(pod["status"]["phase"] == "Running" for pod in pods)
                and {pod["spec"]["nodeName"] for pod in pods}
            )

        kubectl(f"apply -f {WORKLOADS}")
        victim = min(eventually(nodes_in_use))
        kubectl(f"annotate node {victim} sandbox.joiner.dev/spot-warning=now")
        eventually(lambda: victim not in (nodes_in_use() or {victim}))
        pools.write_text(pools.read_text().replace("al2023@latest", "al2023@v20250101"))
        eventually(lambda: "its image is" in kubectl("get events --field-selector reason=Disrupting"))

        assert "unset AWS_PROFILE" in script
        assert_ends_cleanly(sandbox, tmp_path, signal.SIGINT)
        assert sandbox.returncode == 0
