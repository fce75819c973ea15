"""Runs a simulation: wires the stand-ins to each other as events wire the Lambdas, and ticks each minute."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from joiner.manifests.reader import Manifests
from joiner.model.ec2.catalog import Catalog
from joiner.model.ec2.cpu_speed import cpu_speed
from joiner.model.plan import UnschedulablePod
from joiner_cli import offline
from joiner_cli.simulation import lower_bound
from joiner_cli.simulation.account import Account, Instance
from joiner_cli.simulation.clock import TICK_SECONDS, Timings, VirtualClock
from joiner_cli.simulation.cluster import Cluster
from joiner_cli.simulation.consolidate import Consolidate
from joiner_cli.simulation.drain import Drains
from joiner_cli.simulation.provision import Provision
from joiner_cli.simulation.trace import Trace
from joiner_cli.simulation.workloads import PodTemplates, Workloads

# Second 0 of a trace, for schedules. It is a Monday, and is fixed so that equal input gives an equal result.
_ORIGIN = int(datetime(2027, 1, 4, tzinfo=UTC).timestamp())
_FIRST_UNIX_TIME = 10**9  # a trace that starts later than this counts in Unix time
_EKS_TIMINGS = Timings()


class Totals(NamedTuple):
    """What has been counted from the start of the trace up to one of its seconds."""

    second: int
    evictions: int
    pending_pod_seconds: float


@dataclass(frozen=True)
class Result:
    """What a simulation has measured."""

    trace: Trace
    origin: int  # the Unix time of the trace's second 0
    instances: list[Instance]
    hourly_bounds: list[tuple[int, float]]  # each second at which the lower bound changes, with its new value
    totals: list[Totals]  # at each tick, and at the end
    evictions: Counter[str]  # by group
    kept_seconds: Counter[str]  # the time that nodes spent under each keep code
    cancelled: Counter[str]  # the disruptions that were cancelled, by reason
    unschedulable: list[tuple[str, UnschedulablePod]]  # the pods for which some plan had no node, with their groups
    matched_groups: list[str]  # the groups that name a workload in the manifests
    namespaces: set[str]  # of the trace's pods
    unfinished_jobs: int  # at the end of the trace
    mean_cpu_speed: float | None  # of all the vCPU-hours that were billed


def simulate(
    manifests: Manifests,
    catalog: Catalog,
    zones: Sequence[str],
    trace: Trace,
    timings: Timings = _EKS_TIMINGS,
    seed: int = 0,
    on_progress: Callable[[int], None] = lambda seconds: None,
) -> Result:
    """Plays the trace against a cluster that starts with no node. `on_progress` gets the seconds played so far."""
    origin = 0 if trace.start >= _FIRST_UNIX_TIME else _ORIGIN
    clock = VirtualClock(origin + trace.start)
    objects = dataclasses.replace(manifests.objects, pods=(), nodes=(), pod_budgets=())
    empty = offline.snapshot_of(manifests.config, objects, catalog, zones, clock.now())
    templates = PodTemplates(objects.workloads, (pod.group for pod in trace.pods))

    cluster = Cluster(empty, objects.written_pod_budgets, clock, timings, seed)
    workloads = Workloads(trace, origin, templates, cluster, clock, seed)
    account = Account(cluster, clock, timings, seed)
    drains = Drains(cluster, account, clock)
    provision = Provision(cluster, account, drains, clock)
    consolidate = Consolidate(cluster, account, drains, clock)
    cluster.on_unschedulable = provision.note_unschedulable_pod
    account.on_node_created = consolidate.on_launch_needed = provision.wake
    account.on_node_deleted = provision.on_room_ready = consolidate.wake

    totals = [Totals(trace.start, 0, 0)]
    kept_seconds: Counter[str] = Counter()
    for tick in range(trace.start, trace.end, TICK_SECONDS):
        provision.wake(timings.first_tick)
        consolidate.wake(timings.first_tick)
        second = min(tick + TICK_SECONDS, trace.end)
        clock.run_until(origin + second)
        totals.append(Totals(second, workloads.evictions.total(), cluster.pending_pod_seconds))
        for code in consolidate.keep_codes.values():
            kept_seconds[code.value] += second - tick
        on_progress(second - trace.start)

    return Result(
        trace,
        origin,
        list(account.instances.values()),
        lower_bound.hourly_bounds(empty, trace, templates),
        totals,
        workloads.evictions,
        kept_seconds,
        drains.cancelled,
        [(workloads.groups[entry.pod.workload], entry) for entry in provision.unschedulable.values()],
        list(templates.matched),
        {templates.of(pod).namespace for pod in trace.pods},
        workloads.unfinished_jobs,
        _mean_cpu_speed(catalog, account.instances.values(), origin + trace.end),
    )


def _mean_cpu_speed(catalog: Catalog, instances: Iterable[Instance], end: float) -> float | None:
    vcpu_seconds = work = 0.0
    for instance in instances:
        type_name = instance.offering.instance_type
        billed = catalog.types[type_name].vcpu * ((instance.terminated_at or end) - instance.launched_at)
        vcpu_seconds += billed
        work += billed * cpu_speed(type_name)
    return round(work / vcpu_seconds, 3) if vcpu_seconds else None
