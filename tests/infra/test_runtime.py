"""Each built handler starts under Lambda's own runtime client, with nothing on its path but the built layer."""

import json
import os
import platform
import queue
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from uv import find_uv_bin

from joiner_functions.routes import FUNCTIONS
from joiner_local import conda, layer
from joiner_sandbox import environment

CLIENT = "awslambdaric==4.2.3"


@pytest.fixture(scope="module")
def python():
    """The layer is built for this machine's processor, by the same steps as for Lambda's."""
    program = conda.programs("python", [f"python={layer.PYTHON}"]) / "python"

    def install(folder):
        subprocess.run(
            [find_uv_bin(), "pip", "install", "-q", "--python", program, "--target", folder, CLIENT], check=True
        )

    built = layer.layer(f"{platform.machine()}-manylinux_2_34") / "python"
    return program, [built, layer.handlers(), conda.cached("runtime-client", CLIENT + layer.PYTHON, install)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_handler_answers_an_invocation(python, function):
    answers = queue.SimpleQueue()

    class RuntimeApi(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            for name, value in (("Aws-Request-Id", "1"), ("Deadline-Ms", "9" * 13), ("Invoked-Function-Arn", "arn")):
                self.send_header(f"Lambda-Runtime-{name}", value)
            self.send_header("Content-Length", "2")
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b"{}")

        def do_POST(self):
            answers.put((self.path.rpartition("/")[2], self.rfile.read(int(self.headers["Content-Length"]))))

    program, path = python
    settings = dict.fromkeys(
        ("CLUSTER", "TABLE", "BUCKET", "BUS", "CONFIG_BUCKET", "CONFIG_KEY", "PROFILE_PREFIX"), "x"
    )
    with ThreadingHTTPServer((environment.LOOPBACK, 0), RuntimeApi) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        variables = environment.variables() | {f"JOINER_{name}": value for name, value in settings.items()}
        variables |= {"AWS_LAMBDA_RUNTIME_API": f"{environment.LOOPBACK}:{server.server_port}"}
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONUNBUFFERED": "1"}
        arguments = [program, "-S", "-B", "-P", "-m", "awslambdaric", f"joiner_functions.{function}.handler"]
        with subprocess.Popen(arguments, env=variables, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert answers.get(timeout=60) == ("response", b"null")
                assert json.loads(process.stdout.readline())["message"] == "Malformed event"
            finally:
                process.kill()
                server.shutdown()


def test_the_layer_evaluates_a_device_selector(python):
    """The CEL library is imported only for a pod with a claim, so no handler's start shows that it is there."""
    program, path = python
    script = """
from joiner.model.k8s.devices import Device
from joiner.planning.dra.cel import evaluate
print(evaluate("device.driver.matches('^gpu')", Device("gpu.nvidia.com")))
"""
    variables = environment.variables() | {"PYTHONPATH": os.pathsep.join(map(str, path[:2]))}

    assert subprocess.check_output([program, "-S", "-B", "-P", "-c", script], env=variables, text=True) == "True\n"
