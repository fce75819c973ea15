"""Calls one handler as Lambda would, cold, and prints what it used after its own output."""

import contextlib
import importlib
import json
import sys
import time
from pathlib import Path

from joiner.kube.transport import KubeError
from joiner_functions.routes import FUNCTIONS


class _Context:
    aws_request_id = "bench"

    def get_remaining_time_in_millis(self) -> int:
        return FUNCTIONS[sys.argv[1]].timeout_seconds * 1000


def main() -> None:
    handler, start = importlib.import_module(f"joiner_functions.{sys.argv[1]}").handler, time.process_time()
    with contextlib.suppress(KubeError):  # the first step of a drain, which is no part of a pass
        handler(json.loads(sys.argv[2]), _Context())
    # getrusage would give the parent's peak, which a child inherits.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(json.dumps({"CPU seconds": round(time.process_time() - start, 1), "Peak memory, MB": round(peak / 1e6)}))


if __name__ == "__main__":
    main()
