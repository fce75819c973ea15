"""Writes a synthetic trace for `joiner simulate`: services with a daily curve, an HPA each, and roll-outs.

python -m bench.traces --pods 2000 > day.csv
"""

import argparse
import csv
import math
import random
import sys
from collections import deque
from collections.abc import Iterator
from typing import IO, NamedTuple

_HPA_SECONDS = 15  # how often the HPA looks at its metric
_HPA_TOLERANCE = 0.1
_HPA_STABILIZATION_SECONDS = 300  # it scales in only to the most that it has wanted for this long
_NOISE = 0.08  # the standard deviation of the load, as a share of the daily curve
_NOISE_SECONDS = 600  # how long a deviation lasts
_ROLLOUTS_A_DAY = 0.5  # for each service
_SURGE = 0.25  # the share of a Deployment that each step of a roll-out replaces
_MIN_REPLICAS = 2


class Row(NamedTuple):
    arrive_s: int
    leave_s: int
    cpu_milli: int
    memory_mib: int
    gpus: int
    group: str
    revision: int


def generate(pods: int, services: int = 40, hours: float = 24, period_hours: float = 24, seed: int = 0) -> list[Row]:
    """Returns a trace that has about `pods` pods at once on average, and 2.3 times as many at its peak as at night."""
    draw = random.Random(seed)
    weights = [draw.lognormvariate(0, 1) for _ in range(services)]
    rows: list[Row] = []
    for number, weight in enumerate(weights):
        # Each service has its own stream, so that a shorter trace is the start of a longer one.
        own = random.Random(f"{seed} {number}")
        rows += _service(f"app-{number}", pods * weight / sum(weights), round(hours * 3600), period_hours * 3600, own)
    return sorted(rows)


def _service(name: str, mean_replicas: float, end: int, period: float, draw: random.Random) -> Iterator[Row]:
    (cpu,) = draw.choices([100, 250, 500, 1000, 2000], [0.2, 0.3, 0.25, 0.15, 0.1])
    memory = 2 ** round(math.log2(cpu * draw.choice([1, 2, 4, 8])))
    revision = 1
    current: list[int] = []  # the arrival of each pod of this revision
    outdated: list[int] = []  # and of the one before, during a roll-out

    for second, replicas in _replicas(mean_replicas, end, period, draw):
        if draw.random() < _ROLLOUTS_A_DAY * _HPA_SECONDS / period and not outdated:
            revision, current, outdated = revision + 1, [], current
        while outdated and len(outdated) + len(current) > replicas:  # the pods of the last step are Ready by now
            yield Row(outdated.pop(), second, cpu, memory, 0, name, revision - 1)
        surge = math.ceil(replicas * _SURGE) if outdated else 0
        wanted = min(replicas, replicas + surge - len(outdated))
        current += [second] * (wanted - len(current))
        while len(current) > wanted:
            yield Row(current.pop(), second, cpu, memory, 0, name, revision)
    yield from (Row(arrival, end, cpu, memory, 0, name, revision - 1) for arrival in outdated)
    yield from (Row(arrival, end, cpu, memory, 0, name, revision) for arrival in current)


def _replicas(mean: float, end: int, period: float, draw: random.Random) -> Iterator[tuple[int, int]]:
    """Yields each second at which the HPA looks, with the number of replicas that it then sets."""
    peak = draw.gauss(14 / 24, 1.5 / 24)
    kept = math.exp(-_HPA_SECONDS / _NOISE_SECONDS)
    recommendations: deque[int] = deque(maxlen=_HPA_STABILIZATION_SECONDS // _HPA_SECONDS)
    noise, replicas = 0.0, 0
    for second in (0, *range(draw.randint(1, _HPA_SECONDS), end, _HPA_SECONDS)):
        noise = noise * kept + draw.gauss(0, _NOISE * math.sqrt(1 - kept**2))
        load = mean * (1 + 0.4 * math.cos(2 * math.pi * (second / period - peak))) * (1 + noise)
        is_near = replicas and abs(load / replicas - 1) <= _HPA_TOLERANCE
        recommendations.append(replicas if is_near else max(math.ceil(load), _MIN_REPLICAS))
        replicas = max(recommendations[-1], min(replicas, max(recommendations)))
        yield second, replicas


def write(rows: list[Row], stream: IO[str]) -> None:
    csv.writer(stream, lineterminator="\n").writerows([Row._fields, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pods", type=int, default=500, help="at once, on average")
    parser.add_argument("--services", type=int, default=40)
    parser.add_argument("--hours", type=float, default=24, help="the length of the trace")
    parser.add_argument("--period-hours", type=float, default=24, help="the length of the day")
    parser.add_argument("--seed", type=int, default=0)
    write(generate(**vars(parser.parse_args())), sys.stdout)


if __name__ == "__main__":
    main()
