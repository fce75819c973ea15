"""Runs the benchmarks, prints each as a Markdown table, and keeps its figures as JSON."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from bench import workloads
from bench.bench_pool import BenchPool
from bench.results import RESULTS, as_markdown
from joiner.manifests.findings import InvalidInputError
from joiner_sandbox import environment

NAMES = ("planned", "speed", "hard", "evictions", "simulation", "scale", "startup", "bill", "latency")
_FILES = ("ec2-us-east-1.csv", "alibaba-gpu-2023.csv", "online-boutique.csv")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", usage='make bench [DATA=FOLDER] [ONLY="NAME..."]')
    parser.add_argument("--data", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is called {min(unknown)}; there are {', '.join(NAMES)}")
    if arguments.data and (fault := fault_in(arguments.data)):
        parser.error(f"{fault}; see docs/performance.md")
    if not arguments.data:
        print("Without DATA, prices are illustrative and the real workloads are left out.", file=sys.stderr)
    RESULTS.mkdir(parents=True, exist_ok=True)
    with environment.isolated():
        for name in arguments.names or NAMES:
            module = importlib.import_module(f"bench.{name}")
            rows = []
            for row in module.run(arguments.data):
                print(f"{name}: {json.dumps(row)}", file=sys.stderr)
                rows.append(row)
            (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1))
            print(f"\n## {name}\n\n{as_markdown(rows)}", flush=True)


def fault_in(data: Path) -> str | None:
    """Returns what is wrong with the data folder, so that it shows before the benchmarks and not an hour into them."""
    if not data.is_dir():
        return f"there is no folder {data}"
    if missing := [name for name in _FILES if not (data / name).is_file()]:
        return f"{data} lacks {', '.join(missing)}"
    try:
        BenchPool.of(data)
        workloads.every(data)
    except (InvalidInputError, ValueError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    main()
