"""`joiner demo`: narrates a scale-up, a spot interruption and a consolidation in the sandbox.

Every figure is read from the cluster, the table or the mock account.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml
from rich.console import Console

from joiner.manifests import reader
from joiner.model.explanations import NodeExplanation
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS
from joiner.state import bucket
from joiner_cli.deployed import CommandError
from joiner_cli.narration import Narrator
from joiner_cli.savings import command, sources, views
from joiner_cli.tables import table
from joiner_local import bundled_types
from joiner_local.conda import SetupError
from joiner_sandbox import control_plane, live, samples, sandbox
from joiner_sandbox.cloud.fleets import Machine
from joiner_sandbox.kube_client import Object

_LINES_FOR_EACH_POD = ("Pod bound", "Pod evicted")
_WAIT_TIMEOUT_SECONDS = 90
_REPLICAS_AFTER_SHRINKING = {"web": 1}  # the other Deployments go to zero

Value = TypeVar("Value")


def run(console: Console, savings_page: Path) -> None:
    """Starts a sandbox with the sample pools, and runs the demo in it. Raises SetupError if a step fails."""
    control_plane.programs()  # fetched now, so that a first download is not part of the timings
    narrator = Narrator(lambda line: console.print(line, markup=False, soft_wrap=True), leave_out=_LINES_FOR_EACH_POD)
    with live.interruptible():
        narrator.say("sandbox", "starting etcd, kube-apiserver, kube-scheduler, kube-controller-manager and moto")
        with sandbox.running() as box:
            box.install(reader.read([str(samples.POOLS)], bundled_types.types(), cluster_name="sandbox").config)
            narrator.follow(box)
            _Demo(box, narrator, console, savings_page).run()


class _Demo:
    """The demo's three stages, and the costs and timings that it collects for its closing tables."""

    def __init__(self, box: sandbox.Sandbox, narrator: Narrator, console: Console, savings_page: Path) -> None:
        self._box = box
        self._narrator = narrator
        self._console = console
        self._savings_page = savings_page
        self._failures: list[str] = []
        self._live = live.Live(box, self._record_failure)
        self._deployments = list(yaml.safe_load_all(samples.WORKLOADS.read_text()))
        self._replicas = sum(deployment["spec"]["replicas"] for deployment in self._deployments)
        self._timing_rows: list[tuple[str, str]] = []
        self._cost_rows: list[tuple[str, ...]] = []

    def run(self) -> None:
        self._box.tick("consolidate")  # this pass caches the catalogue
        self._wait_for("the watch", lambda: self._box.lambdas.logs("Watching"))
        self._scale_up()
        self._interrupt_spot_node()
        self._shrink()
        self._box.lambdas.kill_all()
        self._narrator.mute()
        self._record_timing("The whole demo", self._narrator.elapsed)
        costs = table(
            "Cost, at illustrative prices", ("After", "Running pods", "Nodes", "$/h", "Types"), self._cost_rows
        )
        title = f"Timings, with instances that boot in {live.BOOT_SECONDS} s"
        self._console.print("", costs, sep="\n")
        self._console.print("", table(title, ("What", "Seconds"), self._timing_rows), sep="\n")

    def _scale_up(self) -> None:
        self._print_heading("1. Pending pods get nodes")
        started = self._box.clock.now()
        for deployment in self._deployments:
            self._box.kube.create(deployment)
            name = deployment["metadata"]["name"]
            self._narrator.say("kubectl", f"applies Deployment {name}: {deployment['spec']['replicas']} replicas")
        messages = self._wait_for("the scheduler", self._unschedulable_messages)
        self._narrator.say("scheduler", f"finds pods unschedulable: {messages[0]}")
        self._wait_until_running("the pods to run")
        bound = len(self._box.lambdas.logs("Pod bound"))
        self._narrator.say("provision", f"has bound {bound} of them itself, where the plan had put them")
        first_launch = min(machine.launched_at for machine in self._machines())
        self._record_timing("Deployments applied to first CreateFleet", first_launch - started)
        self._finish_stage("scale-up", "Deployments applied to every pod running", started)

    def _interrupt_spot_node(self) -> None:
        self._print_heading("2. A spot warning: the node is replaced and drained")
        spot_machines = [machine for machine in self._machines() if machine.capacity_type == "spot"]
        victim = max(spot_machines, key=lambda machine: machine.price)
        started = self._box.clock.now()
        self._live.warn_spot(victim.instance_id)
        self._wait_for("the drain", lambda: victim.hostname not in self._nodes_with_pods())
        evicted = {line["pod"] for line in self._box.lambdas.logs("Pod evicted")}
        self._narrator.say("interrupt", f"has evicted {len(evicted)} pods through the Eviction API")
        self._wait_until_running("the evicted pods to run again")
        self._record_timing("Spot warning to every pod running again", self._box.clock.now() - started)
        self._wait_for("the node to go", lambda: not self._box.state().disruptions)
        self._finish_stage("spot warning", "Spot warning to node gone", started)

    def _shrink(self) -> None:
        self._print_heading("3. The Deployments shrink: empty nodes go, and an oversized one is replaced")
        started = self._box.clock.now()
        self._replicas = sum(_REPLICAS_AFTER_SHRINKING.values())
        for deployment in self._deployments:
            name = deployment["metadata"]["name"]
            replicas = _REPLICAS_AFTER_SHRINKING.get(name, 0)
            self._box.kube.scale(name, replicas)
            self._narrator.say("kubectl", f"scales {name} to {replicas}")
        self._wait_for("the pods to go", lambda: len(self._box.kube.pods()) == self._replicas)
        shrunk_at = self._box.clock.now()
        self._report_savings()
        self._wait_for("consolidate to notice", lambda: self._explanations(since=shrunk_at))
        skipped = max(KEEP_SHAPES_SECONDS, self._box.config.pools[0].consolidate_after or 0)
        self._narrator.say("sandbox", f"moves its clock on by {skipped:.0f} s, past the pool's consolidateAfter")
        self._box.clock.jump(skipped)
        self._wait_for("the fleet to settle", lambda: self._is_settled(since=shrunk_at + skipped))
        timing = f"Shrinking to a settled fleet, less the {skipped:.0f} s skipped"
        self._finish_stage("shrinking", timing, started + skipped)

    def _report_savings(self) -> None:
        """Writes the page that `joiner savings --html` would write for the cluster as it is now."""
        box = self._box
        catalog = bucket.read_catalog(box.aws, box.lambdas.settings.bucket)
        assert catalog is not None
        objects = sources.read(box.kube.transport).objects
        report = command.savings_of(box.config, objects, catalog, box.config.cluster.name, box.clock.now())
        report["illustrativePrices"] = True  # the mock Pricing API answers with illustrative prices
        try:
            views.write_page(report, self._savings_page)
        except CommandError as error:
            raise SetupError(str(error)) from None
        self._narrator.say("savings", f"{views.headline(report)} The page is {self._savings_page}")

    def _explanations(self, since: float) -> tuple[NodeExplanation, ...]:
        """Returns the nodes' explanations, if consolidate has saved them after `since`."""
        saved = bucket.read_explanations(self._box.aws, self._box.lambdas.settings.bucket)
        return saved.nodes if saved and saved.at > since else ()

    def _is_settled(self, since: float) -> bool:
        """Whether a pass has run after `since`, no node is leaving, and there are no more nodes than pods."""
        state = self._box.state()
        return bool(self._explanations(since)) and not state.disruptions and len(state.claims) <= self._replicas

    def _machines(self) -> list[Machine]:
        return list(self._box.account.fleets.machines.values())

    def _nodes_with_pods(self) -> set[str]:
        return {pod["spec"].get("nodeName") for pod in self._box.kube.pods()}

    def _running_pods(self) -> list[Object]:
        pods = self._box.kube.pods()
        return [
            pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        ]

    def _unschedulable_messages(self) -> list[str]:
        """Returns kube-scheduler's message for each pod that it has found unschedulable."""
        return [
            condition["message"]
            for pod in self._box.kube.pods()
            for condition in pod["status"].get("conditions", ())
            if condition.get("reason") == "Unschedulable" and condition["message"]
        ]

    def _print_heading(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")

    def _record_timing(self, label: str, seconds: float) -> None:
        self._timing_rows.append((label, f"{seconds:.1f}"))

    def _record_failure(self, function: str, error: Exception) -> None:
        self._failures.append(f"the {function} handler failed: {type(error).__name__}: {error}")

    def _finish_stage(self, stage: str, timing_label: str, started: float) -> None:
        """Records how long the stage took, and what the nodes cost after it."""
        self._record_timing(timing_label, self._box.clock.now() - started)
        alive = [machine for machine in self._machines() if machine.ended_at is None]
        types = ", ".join(sorted(machine.description["InstanceType"] for machine in alive))
        cost = sum(machine.price for machine in alive)
        self._cost_rows.append((stage, str(len(self._running_pods())), str(len(alive)), f"{cost:.4f}", types))

    def _wait_until_running(self, description: str) -> None:
        """Waits until every replica runs and every node has joined."""
        self._wait_for(description, lambda: len(self._running_pods()) == self._replicas)
        self._wait_for("every node to join", lambda: all(claim.ready_at for claim in self._box.state().claims))
        nodes = {pod["spec"]["nodeName"] for pod in self._running_pods()}
        self._narrator.say("kubelet", f"runs all {self._replicas} pods, on {len(nodes)} nodes")

    def _wait_for(self, description: str, probe: Callable[[], Value]) -> Value:
        """Runs the sandbox until `probe` gives a true value, and returns that value.

        Raises SetupError if a function fails or the time runs out.
        """
        result: Value | None = None

        def is_over() -> bool:
            nonlocal result
            result = probe()
            return bool(result or self._failures)

        self._live.run_until(is_over, _WAIT_TIMEOUT_SECONDS)
        if self._failures:
            raise SetupError(self._failures[0])
        if not result:
            raise SetupError(f"the demo gave up waiting for {description}")
        return result
