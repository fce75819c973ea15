"""Importing each handler, against importing only the libraries that it needs."""

import compileall
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import joiner
import joiner_functions
from bench.results import Row

_COMMON = ("boto3", "msgspec", "kubernetes.client", "aws_lambda_powertools.logging", "aws_lambda_powertools.metrics")
_PLANNING = (*_COMMON, "numpy", "highspy", "cronsim", "yaml", "tomli_w")
_NEEDS = {"provision": _PLANNING, "consolidate": _PLANNING, "interrupt": _COMMON, "watch": _COMMON}
_NEEDS["audit"] = _COMMON
_RUNS = 11


def run(_: Path | None) -> Iterator[Row]:
    for folder in (*joiner.__path__, *joiner_functions.__path__):
        compileall.compile_dir(folder, quiet=1)  # the layer ships with bytecode
    for function, libraries in _NEEDS.items():
        pairs = [(_seconds(*libraries), _seconds(f"joiner_functions.{function}")) for _ in range(_RUNS)]
        bare, own = map(statistics.median, zip(*pairs, strict=True))
        yield {
            "Handler": function,
            "Its libraries, s": round(bare, 3),
            "In all, s": round(own, 3),
            "Ratio": round(own / bare, 2),
        }


def _seconds(*modules: str) -> float:
    program = (
        f"import time; start = time.perf_counter(); import {', '.join(modules)}; print(time.perf_counter() - start)"
    )
    return float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
