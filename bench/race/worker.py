"""The process of one run, inside its network namespace. Its one argument is a Job, as JSON."""

import os
import statistics
import subprocess
import sys
import time

import msgspec

from bench.race import isolation, migration, scenarios
from bench.race.measures import Result
from bench.race.rig import running
from bench.race.runs import Job, Kind, RaceError
from joiner_sandbox import live

_PLAY = {
    Kind.BATCH: scenarios.batch,
    Kind.DAY: scenarios.day,
    Kind.BURST: scenarios.burst,
    Kind.MIGRATION: migration.there_and_back,
}


def play(job: Job) -> Result:
    started_at, commit = time.monotonic(), _commit()
    with running(job) as rig:
        phases = _PLAY[job.run.scenario.kind](rig)
        instances = rig.instances()
        if rig.karpenter.is_running:
            rig.karpenter.check_prices()
        failures = [*rig.failures, *rig.box.kubelets.failures.values()]
    times = os.times()  # only now does it include the control plane and Karpenter
    return Result(
        job.run,
        commit,
        phases,
        rig.planned_hourly_cost,
        instances,
        failures,
        seconds=round(time.monotonic() - started_at),
        cpu_seconds=round(times.user + times.system + times.children_user + times.children_system),
        load=round(statistics.mean(rig.loads), 1),
    )


def _commit() -> str:
    try:
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def main() -> None:
    job = msgspec.json.decode(sys.argv[1], type=Job)
    try:
        isolation.raise_loopback()
        with live.interruptible():
            result = play(job)
    except RaceError as error:
        sys.exit(str(error))
    partial = job.file(".partial")  # so that a result is either whole or absent
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(result), indent=1))
    partial.replace(job.file(".json"))


if __name__ == "__main__":
    main()
