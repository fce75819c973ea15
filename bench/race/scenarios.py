"""The batch, the changing day and the burst, as they are played on the rig."""

import json

import numpy as np
import yaml
from msgspec.structs import replace

from bench.bench_pool import DAEMON_SETS
from bench.race import demand, manifests
from bench.race.measures import Phase
from bench.race.rig import DEPLOYMENTS, Rig
from bench.workloads import Workload
from joiner.planning import planner
from joiner_sandbox.control_plane import DEFAULT_RATE

_SCALED_TO = 0.6
_START_UP_SECONDS = 10  # in which the autoscaler starts its watches


def batch(rig: Rig) -> dict[str, Phase]:
    """Everything at once until it runs, then to rest, and then 60% of it to rest. The phases do not overlap."""
    rig.begin(rig.services, rig.run.contestant.is_joiner)
    first_fleet = rig.first_fleet()
    at_rest = _to_rest(rig, first_fleet.seconds)
    scaled_at = rig.now()
    for service in rig.services:
        rig.box.kube.scale(service.name, round(service.replicas * _SCALED_TO))
    return {"first_fleet": first_fleet, "at_rest": at_rest, "scaled_down": _to_rest(rig, scaled_at)}


def day(rig: Rig) -> dict[str, Phase]:
    """The night's first fleet, and then the day. The phase `trace` is both, which is what `joiner simulate` plays."""
    schedule = demand.day_of(rig.services, rig.run.minutes, rig.run.seed)
    rig.job.file("").with_name("trace.csv").write_text(demand.as_trace(schedule))
    if rig.run.contestant.is_joiner:
        documents = [*manifests.for_joiner(rig.run, rig.pool), *DAEMON_SETS]
        unaliased = json.loads(json.dumps(documents))  # YAML would write a shared list as an anchor
        rig.job.file(".yaml").write_text(yaml.safe_dump_all(unaliased, sort_keys=False))
    rig.begin(schedule.night, rig.run.contestant.is_joiner)
    rig.until("the night's pods to run; the machine may be too busy", rig.all_run, demand.NIGHT_SECONDS - rig.now())
    first_fleet = rig.first_fleet()
    new_version = {
        "minReadySeconds": demand.MIN_READY_SECONDS,
        "template": {"metadata": {"annotations": {"version": "2"}}},
    }
    for change in schedule.changes:
        rig.run_for(change.at - rig.now())
        spec = new_version if change.is_roll_out else {"replicas": change.replicas}
        rig.box.kube.patch(f"{DEPLOYMENTS}/{change.service}", {"spec": spec})
    rig.run_for(schedule.ends_at - rig.now())
    return {
        "first_fleet": first_fleet,
        "day": rig.measure(demand.NIGHT_SECONDS, schedule.ends_at),
        "trace": rig.measure(0, schedule.ends_at),
    }


def burst(rig: Rig) -> dict[str, Phase]:
    """One Deployment is scaled up from zero beside a running autoscaler, at the controllers' default rate."""
    (service,) = rig.services
    rig.box.plane.use_controller_rate(DEFAULT_RATE)
    rig.begin([service._replace(replicas=0)], rig.run.contestant.is_joiner)
    rig.run_for(_START_UP_SECONDS)
    rig.restart_clock()
    rig.box.kube.scale(service.name, service.replicas)
    rig.until("every pod to run", rig.all_run)
    phases = {"first_fleet": rig.measure(0)}

    if rig.run.contestant.is_joiner:  # what one plan costs once all the pods exist
        workload = Workload.of("", np.array([(service.cpu_milli, service.memory_mib, 0)] * service.replicas))
        config = rig.config()
        snapshot = rig.bench_pool.snapshot(workload.pending())
        cluster = replace(snapshot.cluster, binds_pods=config.cluster.binds_pods)
        plan = planner.plan_launches(replace(snapshot, cluster=cluster, pools=config.pools))
        rig.planned_hourly_cost = plan.hourly_cost + len(plan.launch) * rig.bench_pool.node_cost
    return phases


def _to_rest(rig: Rig, start: float) -> Phase:
    is_at_rest = rig.rest()
    return replace(rig.measure(start), is_cut_short=not is_at_rest)
