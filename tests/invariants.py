"""What must hold at every moment. It is judged from the cluster and the account, not by Joiner's own code."""

import math
from collections import Counter, defaultdict

from kubernetes.utils import parse_quantity

from joiner.kube.transport import KubeError
from joiner.state import history_table
from tests.harness import DISRUPTED

SURGE = "joiner.dev/surge"
PROTECTION = "karpenter.sh/do-not-disrupt"
MOST_TRIES = 4  # launches in a row for a pod that stays pending
_INTERRUPTIONS = ("SpotInterruption", "InstanceStopped", "ScheduledEvent", "Unhealthy")
_TRY_SECONDS = 600  # the time in which those count


class Invariants:
    """Collects violations as calls are made: raising inside a handler would only fail that invocation."""

    def __init__(self, loop, budget="100%", node_limit=math.inf):
        self.loop, self.budget, self.node_limit, self.violations = loop, budget, node_limit, []
        self.involuntary = {}  # by name: the deadline of each node that is leaving whatever Joiner decides
        self._ever_leaving, self._begun = set(), set()
        self.most_at_once, self._tainted = 0, set()
        self._tries = defaultdict(list)  # by pending pod: the first instance of each try
        self._seen_instances = {machine.instance_id for machine in loop.launched()}
        self._cost_before = math.inf  # of the fleet, when a consolidation began
        self._lock = loop.box.account.lock  # while it is held, neither the account nor the table changes
        loop.lambdas.hooks.append(self._on_call)
        loop.box.account.on_terminate = loop.box.account.on_stop = self._on_terminate

    def check(self):
        assert self.violations == []

    def check_instances(self):
        with self._lock:
            state, alive = self.loop.box.state(), self.loop.alive()
        self._ever_leaving |= {each.target.instance_id for each in state.disruptions if not each.pod_uids_to_evict}
        known = {claim.instance_id for claim in state.all_claims}
        expected = Counter({launch.id: len(launch.claims) for launch in state.launches})
        if unrecorded := Counter(machine.token for machine in alive if machine.instance_id not in known) - expected:
            self.violations.append(f"{unrecorded.total()} instance(s) beyond those recorded")
        running = [machine for machine in alive if not machine.is_stopped]
        if (count := sum(machine.instance_id not in self._ever_leaving for machine in running)) > self.node_limit:
            self.violations.append(f"{count} nodes under a limit of {self.node_limit}")

    def check_cost_at_rest(self):
        """Call it when the fleet has come to rest, with no more pods than it had at its last consolidation."""
        if (cost := self._cost()) > self._cost_before + 1e-9:
            self.violations.append(f"the fleet costs {cost:.4f}, and {self._cost_before:.4f} before a consolidation")
        self._cost_before = math.inf

    def check_history(self):
        """Every launch, removal, interruption and called-off move that has happened is in the history, once."""
        box = self.loop.box
        items = history_table.read(box.aws, box.lambdas.settings.history_table, 0, box.clock.now())
        entries = [entry for item in items for entry in item.entries]
        told = Counter((entry.event.value, entry.instance_id) for entry in entries)
        for machine in self.loop.launched():
            expected = {"Launched": 1, "Removed": int(machine.ended_at is not None)}
            expected["Started"] = int(machine.started_at is not None)
            for event, count in expected.items():
                if (found := told[event, machine.instance_id]) != count:
                    self.violations.append(f"the history has {found} {event} for {machine.hostname}, and not {count}")
        causes = {(entry.event.value, entry.instance_id, entry.reason) for entry in entries}
        called_off = {
            (instance_id, reason) for event, instance_id, reason in causes if event in ("CalledOff", "Evicted")
        }
        alive = {machine.instance_id for machine in self.loop.alive()}
        for instance_id, reason in self._begun:
            if instance_id in alive and (instance_id, reason) not in called_off:
                self.violations.append(f"the history lacks the end of {reason} for {instance_id}")
            if reason in _INTERRUPTIONS and ("Interrupted", instance_id, reason) not in causes:
                self.violations.append(f"the history lacks {reason} for {instance_id}")
        moved = {pod for entry in entries if entry.began_at for pod in entry.pods}
        self.violations += [f"the history lacks the eviction of {pod}" for pod in set(self.loop.evicted()) - moved]

    def _cost(self):
        return sum(machine.price for machine in self.loop.alive())

    def _on_call(self, call):
        method, _, path = call.name.partition(" ")
        if call.answered and method == "PATCH":
            with self._lock:
                self._check_budget()
        elif call.answered and call.name == "ec2.CreateFleet":
            with self._lock:
                self.check_instances()
                self._check_tries()
        elif call.answered and call.name == "dynamodb.TransactWriteItems":
            written = (each["Put"]["Item"] for each in call.sent["TransactItems"] if "Put" in each)
            with self._lock:
                for item in (each for each in written if each.get("kind") == {"S": "disruption"}):
                    self._on_disruption(*item["id"]["S"].split("/"))
        elif path.endswith("/binding"):
            if call.answered:
                self._check_binding(call.sent["target"]["name"])
        elif not call.answered and "/pods/" in path and method in ("POST", "DELETE"):
            self._check_removal(path.removesuffix("/eviction"), method)

    def _on_disruption(self, instance_id, reason):
        """Notes what a whole fleet costs as a consolidation begins. Losing a node for another reason may cost more."""
        if (instance_id, reason) in self._begun:
            return
        self._begun.add((instance_id, reason))
        if reason != "MakingRoom":
            self._ever_leaving.add(instance_id)
        if reason == "Underutilized":
            disruptions = self.loop.box.state().disruptions
            if self._cost_before == math.inf and len(disruptions) == 1 and not self.loop.unschedulable():
                self._cost_before = self._cost()
        elif reason not in ("Empty", "NeverJoined", "GivenBack") and instance_id not in self.loop.box.kubelets.failures:
            self._cost_before = math.inf

    def _check_tries(self):
        """A launch is a further try for a pending pod if the instance of its last try has booted or ended."""
        new = [machine for machine in self.loop.launched() if machine.instance_id not in self._seen_instances]
        self._seen_instances.update(machine.instance_id for machine in new)
        if not new:
            return
        booted = {node["metadata"]["name"] for node in self.loop.kube.nodes()}
        for pod in self.loop.unschedulable():
            tries = self._tries[pod["metadata"]["uid"]]
            if not tries or tries[-1].ended_at or tries[-1].hostname in booted:
                tries.append(new[0])
                if sum(each.launched_at > new[0].launched_at - _TRY_SECONDS for each in tries) > MOST_TRIES:
                    self.violations.append(f"more than {MOST_TRIES} launches in a row for {pod['metadata']['name']}")

    def _check_budget(self):
        alive = {machine.hostname for machine in self.loop.alive()}
        nodes = [each for each in self.loop.kube.nodes() if each["metadata"]["name"] in alive]
        ready = [each for each in nodes if "karpenter.sh/initialized" in each["metadata"]["labels"]]
        tainted = {
            each["metadata"]["name"]
            for each in ready
            if any(taint["key"] == DISRUPTED for taint in each["spec"].get("taints", ()))
        }
        has_grown, self._tainted = tainted - self._tainted - self.involuntary.keys(), tainted
        pools = {each["metadata"]["name"]: each["metadata"]["labels"]["karpenter.sh/nodepool"] for each in ready}
        for pool in {pools[name] for name in has_grown}:
            # Once `terminating` is committed a node no longer counts, though a fault may yet delay the call.
            ending = {t.node for d in self.loop.box.state().disruptions if d.phase == "terminating" for t in d.targets}
            own = {name for name in pools if pools[name] == pool}
            count = len(own & tainted - ending - self.involuntary.keys())
            self.most_at_once = max(self.most_at_once, count)
            is_share = self.budget.endswith("%")
            allowed = math.ceil(len(own) * int(self.budget[:-1]) / 100) if is_share else int(self.budget)
            if count > allowed:
                self.violations.append(f"{count} of {len(own)} nodes are leaving under a budget of {self.budget}")

    def _check_binding(self, name):
        """A node to which Joiner has bound a pod has room for all its pods."""
        pods = self.loop.kube.items(f"/api/v1/pods?fieldSelector=spec.nodeName%3D{name}")
        running = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        requests = [each["resources"].get("requests", {}) for pod in running for each in pod["spec"]["containers"]]
        for node in (each for each in self.loop.kube.nodes() if each["metadata"]["name"] == name):
            for resource in ("cpu", "memory"):
                requested = sum(parse_quantity(each.get(resource, 0)) for each in requests)
                if requested > parse_quantity(node["status"]["allocatable"][resource]):
                    self.violations.append(f"{name} is overfull in {resource}")

    def _check_removal(self, path, method):
        try:
            pod = self.loop.kube.get(path)
        except KubeError:
            return
        is_protected = PROTECTION in pod["metadata"].get("annotations", {})
        if pod["spec"].get("nodeName") not in self.involuntary and (is_protected or method == "DELETE"):
            self.violations.append(f"{method} of {path}, which is protected or bypasses its budget")
        if pod["spec"].get("nodeName") not in self.involuntary and SURGE in pod["metadata"].get("annotations", {}):
            alike = self.loop.ready(pod["metadata"]["labels"]["app"])
            if all(each["spec"]["nodeName"] == pod["spec"]["nodeName"] for each in alike):
                self.violations.append(f"{method} of {path}, which has no Ready successor on another node")

    def _on_terminate(self, instance_id):
        name = self.loop.fleets.machines[instance_id].hostname
        for pod in self.loop.running():
            owners = [each["kind"] for each in pod["metadata"].get("ownerReferences", ())]
            is_forced = self.loop.clock.now() >= self.involuntary.get(name, math.inf)
            if pod["spec"].get("nodeName") == name and owners != ["DaemonSet"] and not is_forced:
                self.violations.append(f"{name} was ended under {pod['metadata']['name']}")
