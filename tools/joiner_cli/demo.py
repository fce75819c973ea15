"""`joiner demo`: the whole loop, narrated. Every figure is read from the cluster, the table or the mock account."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml
from rich.console import Console

from joiner.manifests import reader
from joiner.model.explanations import Explanation
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS
from joiner.state import bucket
from joiner_cli.deployed import CommandError
from joiner_cli.narration import Narrator
from joiner_cli.plan_report import table
from joiner_cli.savings import command, reading, views
from joiner_local import bundled_types
from joiner_local.conda import SetupError
from joiner_sandbox import control_plane, live, samples, sandbox
from joiner_sandbox.kube_client import Object

_PATIENCE_SECONDS = 90
_SHRUNK = {"web": 1}  # the other Deployments go to zero

Value = TypeVar("Value")


def run(console: Console, page: Path) -> None:
    control_plane.programs()  # a first download is not part of the timings
    narrator = Narrator(lambda line: console.print(line, markup=False, soft_wrap=True), leave_out=("Pod evicted",))
    with live.interruptible():
        narrator.say("sandbox", "starting etcd, kube-apiserver, kube-scheduler, kube-controller-manager and moto")
        with sandbox.running() as box:
            box.install(reader.read([str(samples.POOLS)], bundled_types.types(), cluster_name="sandbox").config)
            narrator.follow(box)
            _Demo(box, narrator, console, page).play()


class _Demo:
    def __init__(self, box: sandbox.Sandbox, narrator: Narrator, console: Console, page: Path) -> None:
        self._box, self._narrator, self._console, self._page = box, narrator, console, page
        self._failures: list[str] = []
        self._live = live.Live(box, self._fail)
        self._deployments = list(yaml.safe_load_all(samples.WORKLOADS.read_text()))
        self._wanted = sum(each["spec"]["replicas"] for each in self._deployments)
        self._timings: list[tuple[str, str]] = []
        self._fleets: list[tuple[str, ...]] = []

    def play(self) -> None:
        self._box.tick("consolidate")  # which caches the catalogue
        self._await("the watch", lambda: self._box.lambdas.logs("Watching"))
        self._scale_up()
        self._interrupt()
        self._shrink()
        self._box.lambdas.kill_all()
        self._narrator.fall_silent()
        self._timings.append(("The whole demo", f"{self._narrator.elapsed:.1f}"))
        self._console.print(
            "",
            table("Cost, at illustrative prices", ("After", "Running pods", "Nodes", "$/h", "Types"), self._fleets),
            sep="\n",
        )
        self._console.print(
            "",
            table(f"Timings, with instances that boot in {live.BOOT_SECONDS} s", ("What", "Seconds"), self._timings),
            sep="\n",
        )

    def _scale_up(self) -> None:
        self._act("1. Pending pods get nodes")
        started = self._box.clock.now()
        for deployment in self._deployments:
            self._box.kube.create(deployment)
            self._narrator.say(
                "kubectl",
                f"applies Deployment {deployment['metadata']['name']}: {deployment['spec']['replicas']} replicas",
            )
        stuck = self._await(
            "the scheduler", lambda: [message for pod in self._box.kube.pods() if (message := _unschedulable(pod))]
        )
        self._narrator.say("scheduler", f"finds pods unschedulable: {stuck[0]}")
        self._await_running("the pods to run")
        first_launch = min(machine.launched_at for machine in self._box.account.fleets.machines.values())
        self._timings.append(("Deployments applied to first CreateFleet", f"{first_launch - started:.1f}"))
        self._finish("scale-up", "Deployments applied to every pod running", started)

    def _interrupt(self) -> None:
        self._act("2. A spot warning: the node is replaced and drained")
        spot = [machine for machine in self._box.account.fleets.machines.values() if machine.capacity_type == "spot"]
        victim, started = max(spot, key=lambda machine: machine.price), self._box.clock.now()
        self._live.warn_spot(victim.instance_id)
        self._await(
            "the drain", lambda: victim.hostname not in {pod["spec"].get("nodeName") for pod in self._box.kube.pods()}
        )
        evicted = {line["pod"] for line in self._box.lambdas.logs("Pod evicted")}
        self._narrator.say("interrupt", f"has evicted {len(evicted)} pods through the Eviction API")
        self._await_running("the evicted pods to run again")
        self._timings.append(("Spot warning to every pod running again", f"{self._box.clock.now() - started:.1f}"))
        self._await("the node to go", lambda: not self._box.state().disruptions)
        self._finish("spot warning", "Spot warning to node gone", started)

    def _shrink(self) -> None:
        self._act("3. The Deployments shrink: empty nodes go, and an oversized one is replaced")
        started, self._wanted = self._box.clock.now(), sum(_SHRUNK.values())
        for name in (deployment["metadata"]["name"] for deployment in self._deployments):
            self._box.kube.scale(name, _SHRUNK.get(name, 0))
            self._narrator.say("kubectl", f"scales {name} to {_SHRUNK.get(name, 0)}")
        self._await("the pods to go", lambda: len(self._box.kube.pods()) == self._wanted)
        shrunk_at = self._box.clock.now()
        self._report_savings()
        self._await("consolidate to notice", lambda: self._verdicts(since=shrunk_at))
        skip = max(KEEP_SHAPES_SECONDS, self._box.config.pools[0].consolidate_after or 0)
        self._narrator.say("sandbox", f"moves its clock on by {skip:.0f} s, past the pool's consolidateAfter")
        self._box.clock.jump(skip)
        self._await("the fleet to settle", lambda: self._is_settled(since=shrunk_at + skip))
        self._finish("shrinking", f"Shrinking to a settled fleet, less the {skip:.0f} s skipped", started + skip)

    def _report_savings(self) -> None:
        box = self._box
        catalog = bucket.read_catalog(box.aws, box.lambdas.settings.bucket)
        assert catalog is not None
        found = reading.read(box.kube.transport).objects
        report = command.of_objects(box.config, found, catalog, box.config.cluster.name, box.clock.now())
        report["illustrativePrices"] = True  # the mock Pricing API answers from the formula
        try:
            views.write_page(report, self._page)
        except CommandError as error:
            raise SetupError(str(error)) from None
        self._narrator.say("savings", f"{views.headline(report)} The page is {self._page}")

    def _verdicts(self, since: float) -> tuple[Explanation, ...]:
        verdicts = bucket.read_explanations(self._box.aws, self._box.lambdas.settings.bucket)
        return verdicts.nodes if verdicts and verdicts.at > since else ()

    def _is_settled(self, since: float) -> bool:
        state = self._box.state()
        return bool(self._verdicts(since)) and not state.disruptions and len(state.claims) <= self._wanted

    def _act(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")

    def _finish(self, stage: str, timing: str, started: float) -> None:
        self._timings.append((timing, f"{self._box.clock.now() - started:.1f}"))
        alive = [machine for machine in self._box.account.fleets.machines.values() if machine.ended_at is None]
        types = ", ".join(sorted(machine.description["InstanceType"] for machine in alive))
        self._fleets.append(
            (stage, str(len(self._running())), str(len(alive)), f"{sum(m.price for m in alive):.4f}", types)
        )

    def _running(self) -> list[Object]:
        return [
            p
            for p in self._box.kube.pods()
            if p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"]
        ]

    def _await_running(self, what: str) -> None:
        self._await(what, lambda: len(self._running()) == self._wanted)
        self._await("every node to join", lambda: all(claim.ready_at for claim in self._box.state().claims))
        nodes = {pod["spec"]["nodeName"] for pod in self._running()}
        self._narrator.say("scheduler", f"has bound all {self._wanted} pods, on {len(nodes)} nodes")

    def _await(self, what: str, probe: Callable[[], Value]) -> Value:
        results: list[Value] = []

        def is_over() -> bool:
            results[:] = [probe()]
            return bool(results[0] or self._failures)

        if not self._live.run_until(is_over, _PATIENCE_SECONDS) or self._failures:
            raise SetupError(self._failures[0] if self._failures else f"the demo gave up waiting for {what}")
        return results[0]

    def _fail(self, function: str, error: Exception) -> None:
        self._failures.append(f"the {function} handler failed: {type(error).__name__}: {error}")


def _unschedulable(pod: Object) -> str | None:
    return next(
        (each["message"] for each in pod["status"].get("conditions", ()) if each.get("reason") == "Unschedulable"), None
    )
