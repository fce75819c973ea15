"""`make race`: Joiner against a real Karpenter. Plays the runs that have no result yet, and prints the tables."""

import argparse
import math
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import msgspec

from bench.__main__ import fault_in
from bench.race import isolation, karpenter, report, runs, simulated
from bench.race.measures import Result
from bench.race.runs import Job, RaceError, Run
from bench.results import as_markdown
from joiner_local.conda import SetupError
from joiner_sandbox import control_plane, live

RESULTS = Path("build/race")

_USAGE = (
    'make race CONTROLLER=FILE CRDS=FOLDER DATA=FOLDER [ONLY="NAME..."] [CONTESTANTS="NAME..."] [SEEDS="0 1 2"] '
    "[JOBS=1] [AGAIN=1] [MINUTES=30] [SCALE=1]"
)
_POLL_SECONDS = 1
_SUFFIXES = (".json", ".log", ".karpenter.log", ".joiner.log")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make race", usage=_USAGE)
    defaults = {"seeds": "0 1 2", "jobs": "1", "minutes": str(runs.DAY_MINUTES), "scale": "1"}
    for name in ("controller", "crds", "data", "only", "contestants", *defaults):
        parser.add_argument(f"--{name}", default=defaults.get(name, ""))
    parser.add_argument("--again", action="store_true")
    arguments = parser.parse_args(argv)
    try:
        chosen = _runs(arguments, arguments.contestants.split())
        at_once = _whole_number("JOBS", arguments.jobs, least=1)
        paths = _checked_paths(arguments)
        isolation.check_available()
        control_plane.programs()  # a run could not download them
        jobs = [Job(run, *paths) for run in chosen]
        with live.interruptible():
            failed = _play([job for job in jobs if arguments.again or not job.file(".json").exists()], at_once)
        # Other contestants' stored results are shown too, so that one side can be played again alone.
        shown = [Job(run, *paths) for run in _runs(arguments, [])]
        shown.sort(key=lambda job: (runs.SCENARIOS.index(job.run.scenario), runs.CONTESTANTS.index(job.run.contestant)))
        results = [_result(job) for job in shown if job.file(".json").exists()]
    except (RaceError, SetupError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        _say("Stopped. The same command, without AGAIN, goes on with the runs that have no result.")
        return 130
    print(report.tables(results), flush=True)
    _print_simulated_days(shown)
    if commits := sorted({result.commit for result in results if result.run.contestant.is_joiner}):
        _say(f"Joiner's results are from {', '.join(commits)}.")
    if failed:
        _say(f"These runs failed, and are not in the tables: {', '.join(job.run.name for job in failed)}")
    return 1 if failed else 0


def _print_simulated_days(jobs: Sequence[Job]) -> None:
    """Prints each day beside its simulation. Only Joiner's runs of the day write the manifests for that."""
    days = [job for job in jobs if job.file(".yaml").exists() and job.file(".json").exists()]
    if rows := [simulated.row(job, _result(job)) for job in days]:
        print(f"\n## day, simulated\n\n{as_markdown(rows)}")


def _runs(arguments: argparse.Namespace, contestants: Sequence[str]) -> list[Run]:
    chosen = runs.every(
        runs.scenarios_named(arguments.only.split()),
        runs.contestants_named(contestants),
        sorted({_whole_number("SEEDS", word, least=0) for word in arguments.seeds.split() or [""]}),
        _positive_number("SCALE", arguments.scale),
        _positive_number("MINUTES", arguments.minutes),
    )
    if not chosen:
        raise RaceError("CONTESTANTS: the migration needs joiner or joiner-bind")
    return chosen


def _whole_number(name: str, text: str, least: int) -> int:
    if not (text.isdecimal() and int(text) >= least):
        raise RaceError(f"{name}: {text!r} is not a whole number of {least} or more")
    return int(text)


def _positive_number(name: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise RaceError(f"{name}: {text!r} is not a number above 0")
    return number


def _checked_paths(arguments: argparse.Namespace) -> tuple[str, str, str, str]:
    """Returns the absolute paths of a Job, so that a fault shows now and not an hour into the race."""
    if missing := [name.upper() for name in ("controller", "crds", "data") if not getattr(arguments, name)]:
        raise RaceError(f"{', '.join(missing)} must be given; see docs/performance.md")
    controller, crds, data = (
        Path(os.path.abspath(os.path.expanduser(path)))
        for path in (arguments.controller, arguments.crds, arguments.data)
    )
    if not (controller.is_file() and os.access(controller, os.X_OK)):
        raise RaceError(f"CONTROLLER: {controller} is not an executable file")
    karpenter.definitions(crds)
    if fault := fault_in(data):
        raise RaceError(f"DATA: {fault}; see docs/performance.md")
    return str(controller), str(crds), str(data), str(RESULTS.absolute())


def _play(jobs: Sequence[Job], at_once: int) -> list[Job]:
    """Plays the jobs, each in a process and a network namespace of its own. Returns those that failed."""
    _say(f"{len(jobs)} run(s) to play, {at_once} at a time. Results and logs go to {RESULTS}.")
    waiting, failed = deque(jobs), []
    playing: dict[Job, subprocess.Popen[bytes]] = {}
    try:
        while waiting or playing:
            if waiting and len(playing) < at_once:
                job = waiting.popleft()
                playing[job] = _start(job)
            time.sleep(_POLL_SECONDS)
            for job in [job for job, process in playing.items() if process.poll() is not None]:
                if playing.pop(job).returncode:
                    failed.append(job)
                    last_line = job.file(".log").read_text(errors="replace").strip().rpartition("\n")[2]
                    _say(f"{job.run.name}: failed: {last_line}\n  see {job.file('.log')}")
                else:
                    result = _result(job)
                    cores = result.cpu_seconds / result.seconds
                    _say(f"{job.run.name}: done in {result.seconds:.0f} s, on {cores:.2f} cores at load {result.load}")
    finally:
        for process in playing.values():
            process.terminate()
        for process in playing.values():
            process.wait()
    return failed


def _start(job: Job) -> subprocess.Popen[bytes]:
    _say(f"{job.run.name}: started")
    job.file("").parent.mkdir(parents=True, exist_ok=True)
    for suffix in _SUFFIXES:
        job.file(suffix).unlink(missing_ok=True)
    command = isolation.python_command("-m", "bench.race.worker", msgspec.json.encode(job).decode())
    with job.file(".log").open("wb") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _result(job: Job) -> Result:
    try:
        return msgspec.json.decode(job.file(".json").read_bytes(), type=Result)
    except msgspec.DecodeError as error:
        raise RaceError(f"cannot read {job.file('.json')} ({error}); delete it to play that run again") from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
