"""Random schedules of faults. `make faults` runs 500; `make faults SEED=n RUNS=1` repeats one."""

import math
import os
import random

import pytest

from tests.faults import fleets
from tests.faults.policies import EVENTS, PolicyRun
from tests.faults.scenarios import SCENARIOS, Run, Size
from tests.faults.standby import StandbyRun

FIRST = int(os.environ.get("FAULT_SEED", "0"))
RUNS = int(os.environ.get("FAULT_RUNS", "8"))
FULL_SIZE_EVERY = 5  # of the fleets


def runs(count, count_with_bind):
    """Parametrizes a test by seed and placement."""
    counts = {"scheduler": count, "bind": count_with_bind}
    cases = [(seed, placement) for placement in counts for seed in range(FIRST, FIRST + counts[placement])]
    return pytest.mark.parametrize(("seed", "placement"), cases, ids=[f"seed {s}, {p}" for s, p in cases])


def kinds_of(faults, rng):
    def is_write(call):
        return call.is_write

    def is_launch(call):
        return call.name == "ec2.CreateFleet"

    def where():
        return rng.choice([(is_write, rng.randrange(40)), (is_write, rng.randrange(12)), (is_launch, 0)])

    def crash():
        matches, skip = where()
        faults.crash(matches, rng.random() < 0.5, skip)

    def throttle():
        service = rng.choice(["ec2", "dynamodb", "kubernetes", None])
        faults.throttle(lambda call: call.service == service if service else is_launch(call), rng.choice([5, 40, 150]))

    def outage(service, calls):
        return lambda: faults.outage(service, rng.choice([10, 70, 200]), rng.randrange(calls))

    return [
        crash,
        lambda: faults.lose_response(*where()),
        lambda: faults.garble_events(rng.choice([0, 0.5, 1]), rng.choice([0, 0.5])),
        lambda: faults.stall(*where()),
        lambda: faults.hide_new_instances(rng.choice([90, 400])),
        throttle,
        lambda: faults.cut_lists(rng.choice([30, 100])),
        outage("kubernetes", 40),
        outage("dynamodb", 60),
        outage("s3", 3),
    ]


def node_faults_of(faults, rng):
    """The first three leave the same nodes to be launched, so they suit a scenario that knows its outcome."""
    return [
        lambda: faults.nodes.end_new_instances(rng.choice([1, 2, math.inf])),
        lambda: faults.nodes.taint_for(rng.choice([20, 100])),
        lambda: faults.nodes.lose_memory(rng.choice([0.1, 0.2])),
        lambda: faults.nodes.enlarge_daemon_pods("700m"),
        lambda: faults.nodes.label_late("700m"),
    ]


def draw_conditions(run, rng):
    """In half of the runs each, calls take time, invocations overlap, and new nodes are not as predicted."""
    if rng.random() < 0.5:
        run.faults.add_latency()
    run.overlaps = rng.random() < 0.5
    if rng.random() < 0.5:
        rng.choice(node_faults_of(run.faults, rng)[:3])()


@runs(RUNS, count_with_bind=max(RUNS // 12, min(RUNS, 4)))
def test_a_random_schedule_breaks_no_promise(loop, seed, placement, record_property):
    """The seed fixes the scenario and its first fault, so that any 40 in a row run each under each."""
    rng = random.Random(seed)
    run = Run(loop, SCENARIOS[seed % 4], Size(rng.choice([1, 1, 2]), rng.random() < 0.5), seed, placement)
    kinds = kinds_of(run.faults, rng)

    for arm in (kinds[(seed // 4 + seed % 4 * 3) % len(kinds)], *rng.choices(kinds, k=rng.randint(0, 3))):
        arm()
    draw_conditions(run, rng)
    run.begin()
    run.run_for(rng.randint(2, 5))

    record_property("faults", run.faults.struck)
    run.finish()


@pytest.mark.parametrize("seed", range(FIRST, FIRST + max(RUNS // 5, min(RUNS, len(EVENTS)))), ids="seed {}".format)
def test_a_random_schedule_breaks_no_promise_with_the_policies_on(loop, seed, record_property):
    rng, run = random.Random(seed), PolicyRun(loop, EVENTS[seed % len(EVENTS)], seed)

    for arm in rng.choices(kinds_of(run.faults, rng), k=rng.randint(1, 4)):
        arm()
    draw_conditions(run, rng)
    run.begin()
    run.run_for(rng.randint(2, 5))

    record_property("faults", run.faults.struck)
    run.finish()


@runs(max(RUNS // 12, min(RUNS, 2)), count_with_bind=max(RUNS // 25, 1))
def test_a_random_schedule_breaks_no_promise_with_standby_nodes(loop, seed, placement, record_property):
    rng, run = random.Random(seed), StandbyRun(loop, seed, placement)

    def is_stop_or_start(call):
        return call.name in ("ec2.StopInstances", "ec2.StartInstances")

    rng.choice([run.faults.lose_response, run.faults.stall])(is_stop_or_start, rng.randrange(3))
    for arm in rng.choices(kinds_of(run.faults, rng), k=rng.randint(1, 4)):
        arm()
    draw_conditions(run, rng)
    run.begin()
    run.run_for(rng.randint(6, 14))

    record_property("faults", run.faults.struck)
    run.finish()


@runs(max(RUNS // 20, min(RUNS, 2)), count_with_bind=max(RUNS // 50, 1))
def test_a_random_schedule_breaks_no_promise_in_a_fleet_of_deployments(loop, seed, placement, record_property):
    """Calls take time, and invocations overlap. A fleet has about 50 pods, or 300 at full size."""
    rng = random.Random(seed)
    deployments = 30 if seed % FULL_SIZE_EVERY == FULL_SIZE_EVERY - 1 else 5
    run = fleets.FleetRun(loop, fleets.EVENTS[seed % len(fleets.EVENTS)], deployments, seed, placement)
    run.populate()
    if placement == "bind" and seed // len(fleets.EVENTS) % 2:
        loop.mark_as_grown()

    run.overlaps = True
    run.faults.add_latency()
    node_faults = rng.sample(node_faults_of(run.faults, rng), rng.randint(1, 2))
    for arm in (*node_faults, *rng.choices(kinds_of(run.faults, rng), k=rng.randint(0, 2))):
        arm()
    run.begin()
    run.run_for(rng.randint(3, 6))

    record_property("faults", run.faults.struck)
    run.finish()
