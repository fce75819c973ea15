"""The changing day: when each Deployment is resized or rolled out, and the same demand as a trace."""

import csv
import io
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.race.services import Service

NIGHT_SECONDS = 120  # before the day, in which the first nodes boot
MIN_READY_SECONDS = 10  # of a pod that is rolled out

_RESIZE_SECONDS = 15  # a HorizontalPodAutoscaler's period
_ROLL_OUT_SECONDS = 45  # for which a Deployment is not resized once its roll-out has begun
_ROLL_OUTS_AT = (0.35, 0.7)  # as shares of the day


class Change(NamedTuple):
    at: int  # seconds since the night began
    service: str
    replicas: int
    is_roll_out: bool = False


class Day(NamedTuple):
    night: list[Service]
    changes: list[Change]  # in order
    ends_at: int


def day_of(services: Sequence[Service], minutes: float, seed: int) -> Day:
    """Each service rises to 2.5 times its night, at a time of its own, and falls again. The two largest roll out."""
    draw = random.Random(seed)
    seconds = round(minutes * 60)
    largest = sorted(services, key=lambda service: -service.cpu_milli * service.replicas)
    roll_outs = {service.name: round(share * seconds) for service, share in zip(largest, _ROLL_OUTS_AT, strict=False)}
    night, changes = [], []
    for service in services:
        peak = draw.uniform(0.3, 0.55)
        replicas = _replicas(service, 0, peak)
        night.append(service._replace(replicas=replicas))
        roll_out_at = roll_outs.get(service.name, math.inf)
        moments = set(range(draw.randrange(_RESIZE_SECONDS), seconds, _RESIZE_SECONDS))
        for at in sorted(moments | ({roll_outs[service.name]} if service.name in roll_outs else set())):
            wanted = _replicas(service, at / seconds, peak)
            if at == roll_out_at:
                changes.append(Change(NIGHT_SECONDS + at, service.name, replicas, is_roll_out=True))
            elif wanted != replicas and not roll_out_at < at < roll_out_at + _ROLL_OUT_SECONDS:
                replicas = wanted
                changes.append(Change(NIGHT_SECONDS + at, service.name, replicas))
    return Day(night, sorted(changes), NIGHT_SECONDS + seconds)


def as_trace(day: Day) -> str:
    """Returns the night and the day as CSV for `joiner simulate`.

    A roll-out's pods are a new group, as they are a new ReplicaSet. It goes as fast as it would with room to spare.
    """
    rows = []
    for service in day.night:
        arrivals: dict[str, list[int]] = defaultdict(list)  # of the pods that exist, by group
        for at, group, replicas in _group_sizes(service, day):
            pods = arrivals[group]
            pods += [at] * (replicas - len(pods))
            while len(pods) > replicas:
                rows.append((pods.pop(), at, service.cpu_milli, service.memory_mib, 0, group))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("arrive_s", "leave_s", "cpu_milli", "memory_mib", "gpus", "group"))
    writer.writerows(sorted(rows))
    return text.getvalue()


def _replicas(service: Service, time_of_day: float, peak: float) -> int:
    level = 0.6 + 0.9 * math.exp(-(((time_of_day - peak) / 0.18) ** 2))
    return max(round(service.replicas * level), 2)


def _group_sizes(service: Service, day: Day) -> Iterator[tuple[int, str, int]]:
    """Yields the time, the group and its new size, for each change to one of the service's ReplicaSets."""
    group = service.name
    yield 0, group, service.replicas
    for change in (each for each in day.changes if each.service == service.name):
        if not change.is_roll_out:
            yield change.at, group, change.replicas
            continue
        old_group, group = group, f"{service.name}-v2"
        for wave, (old, new) in enumerate(_rolling_update(change.replicas)):
            at = min(change.at + wave * MIN_READY_SECONDS, day.ends_at)
            yield at, old_group, old
            yield at, group, new
    yield day.ends_at, group, 0


def _rolling_update(replicas: int) -> Iterator[tuple[int, int]]:
    """Yields the old and new pods of each wave, under the default maxSurge and maxUnavailable of 25%."""
    most, fewest_available = replicas + math.ceil(replicas / 4), replicas - replicas // 4
    old, new = replicas, 0
    while old or new < replicas:
        old = max(fewest_available - new, 0)
        new = min(most - old, replicas)
        yield old, new
