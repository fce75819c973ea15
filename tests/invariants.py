"""What must hold at every moment. It is judged from the cluster and the account, not by Joiner's own code."""

import math
from collections import Counter

from joiner.kube.transport import KubeError
from tests.harness import DISRUPTED

SURGE = "joiner.dev/surge"
PROTECTION = "karpenter.sh/do-not-disrupt"


class Invariants:
    """Collects violations as calls are made: raising inside a handler would only fail that invocation."""

    def __init__(self, loop, budget="100%", node_limit=math.inf):
        self.loop, self.budget, self.node_limit, self.violations = loop, budget, node_limit, []
        self.involuntary = {}  # by name: the deadline of each node that is leaving whatever Joiner decides
        self._ever_leaving = set()
        self.most_at_once, self._tainted = 0, set()
        loop.lambdas.hooks.append(self._on_call)
        loop.box.account.on_terminate = self._on_terminate

    def check(self):
        assert self.violations == []

    def check_instances(self):
        state, alive = self.loop.box.state(), self.loop.alive()
        known = {claim.instance_id for claim in state.claims}
        expected = Counter({launch.id: len(launch.claims) for launch in state.launches})
        if unrecorded := Counter(machine.token for machine in alive if machine.instance_id not in known) - expected:
            self.violations.append(f"{unrecorded.total()} instance(s) beyond those recorded")
        if (count := sum(machine.instance_id not in self._ever_leaving for machine in alive)) > self.node_limit:
            self.violations.append(f"{count} nodes under a limit of {self.node_limit}")

    def _on_call(self, call):
        method, _, path = call.name.partition(" ")
        if call.answered and method == "PATCH":
            self._check_budget()
        elif call.answered and call.name == "ec2.CreateFleet":
            self.check_instances()
        elif call.answered and call.name == "dynamodb.TransactWriteItems":
            written = (each["Put"]["Item"] for each in call.sent["TransactItems"] if "Put" in each)
            ids = (each["id"]["S"] for each in written if each["kind"]["S"] == "disruption")
            self._ever_leaving |= {each.partition("/")[0] for each in ids if not each.endswith("/MakingRoom")}
        elif not call.answered and "/pods/" in path and method in ("POST", "DELETE"):
            self._check_removal(path.removesuffix("/eviction"), method)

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
