"""Runs the benchmarks, prints each as a Markdown table, and keeps the figures for the chart."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from bench.results import as_markdown
from joiner_sandbox import environment

NAMES = ("planned", "speed", "fragmented", "scale", "startup", "bill", "latency", "settled")
RESULTS = Path("build/bench")
_FILES = ("ec2-us-east-1.csv", "alibaba-gpu-2023.csv", "online-boutique.csv")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(_FILES)}")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; or chart, which redraws the docs' chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*NAMES, "chart"}:
        parser.error(f"no benchmark is called {min(unknown)}; there are {', '.join(NAMES)}")
    if missing := [name for name in _FILES if arguments.data and not (arguments.data / name).is_file()]:
        parser.error(f"{arguments.data} lacks {', '.join(missing)}; see docs/performance.md")
    if not arguments.data:
        print("Without DATA, prices are illustrative and the real workloads are left out.", file=sys.stderr)
    RESULTS.mkdir(parents=True, exist_ok=True)
    with environment.isolated():
        for name in arguments.names or NAMES:
            module = importlib.import_module(f"bench.{name}")
            if name == "chart":
                module.draw(RESULTS)
                continue
            rows = []
            for row in module.run(arguments.data):
                print(f"{name}: {json.dumps(row)}", file=sys.stderr)
                rows.append(row)
            (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1))
            print(f"\n## {name}\n\n{as_markdown(rows)}", flush=True)


if __name__ == "__main__":
    main()
