"""What stands in for Kubernetes: the API server's nodes and pods, kube-scheduler, the kubelets and DaemonSets."""

import random
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from joiner.kube import decode, wire
from joiner.manifests.objects import allowed_disruptions
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodDisruptionBudget
from joiner.model.k8s.taints import CORDONED
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, state_node_of
from joiner.planning.scheduling.kube_scheduler import KubeScheduler
from joiner_cli.simulation.clock import Timings, Turn, VirtualClock


class Cluster:
    """The nodes and pods of a simulation. Every change that could give a pending pod room wakes the scheduler."""

    def __init__(
        self,
        empty: Snapshot,
        pod_budgets: Iterable[wire.PodDisruptionBudget],
        clock: VirtualClock,
        timings: Timings,
        seed: int,
    ) -> None:
        self._empty = empty
        self._clock = clock
        self._timings = timings
        self._random = random.Random(f"uids {seed}")
        self.nodes: dict[str, Node] = {}  # by name
        self.pods: dict[str, Pod] = {}  # by uid
        self._pods_by_node: dict[str, dict[str, Pod]] = {"": {}}  # unbound pods are under "", in order of creation
        self._state_nodes: dict[str, StateNode] = {}  # the scheduler's view of the nodes that have not changed since
        self._has_more_room = False  # since the scheduler last tried the pending pods
        self._budgets = [(decode.pod_budget(source), source.spec) for source in pod_budgets]
        self._covered: list[dict[str, None]] = [{} for _ in self._budgets]  # for each budget, its pods' uids
        self._budgets_by_labels: dict[tuple[object, ...], list[int]] = {}
        self._waited_seconds = 0.0  # by the pods that wait no longer

        self.on_unschedulable: Callable[[], None] = lambda: None
        self.on_bound: Callable[[Pod], None] = lambda pod: None
        self.on_evicted: Callable[[Pod], None] = lambda pod: None

    def snapshot(self) -> Snapshot:
        """Returns the cluster as it is now, without the table and the PodDisruptionBudgets."""
        nodes, pods = tuple(self.nodes.values()), tuple(self.pods.values())
        return replace(self._empty, now=self._clock.now(), nodes=nodes, pods=pods)

    def pods_on(self, node_name: str) -> list[Pod]:
        return list(self._pods_by_node.get(node_name, {}).values())

    @property
    def unbound_pods(self) -> list[Pod]:
        return self.pods_on("")

    @property
    def pending_pod_seconds(self) -> float:
        """How long all the pods so far have waited for a node."""
        return self._waited_seconds + sum(map(self._age, self.unbound_pods))

    def pod_budgets(self) -> tuple[PodDisruptionBudget, ...]:
        return tuple(replace(budget, allowed=self._allowed(index)) for index, (budget, _) in enumerate(self._budgets))

    def put_node(self, node: Node) -> None:
        """Creates or updates a Node, and starts the DaemonSet pods that it lacks."""
        self.nodes[node.name] = node
        running = {pod.workload for pod in self._pods_by_node.setdefault(node.name, {}).values()}
        for daemon_set in self._empty.daemon_sets:
            if daemon_set.pod.workload not in running and daemon_set.runs_on(node.labels, node.taints):
                self._put(replace(self._new_pod(daemon_set.pod), node=node.name, started_at=self._clock.now()))
        self._state_nodes.pop(node.name, None)
        self._note_room()

    def delete_node(self, name: str) -> None:
        """Deletes a Node whose instance has gone. A workload pod that is still on it counts as evicted."""
        for pod in self.pods_on(name):
            self.evict(pod, respects_budgets=False)
            self.remove(pod.uid)
        del self.nodes[name], self._pods_by_node[name]
        self._state_nodes.pop(name, None)

    def create(self, template: Pod) -> str:
        """Creates an unbound pod like this one, and returns its uid."""
        pod = replace(self._new_pod(template), unready=True)
        self._put(pod)
        for index in self._budgets_covering(pod):
            self._covered[index][pod.uid] = None
        self._clock.after(0, self._schedule, Turn.SCHEDULER)
        return pod.uid

    def bind(self, uid: str, node_name: str) -> None:
        pod = self._pods_by_node[""].pop(uid)
        self._waited_seconds += self._age(pod)
        pod = replace(pod, node=node_name, unschedulable=False, started_at=self._clock.now())
        self._put(pod)
        self._clock.after(self._timings.pod_start, partial(self._make_ready, uid))
        self.on_bound(pod)

    def set_deletion_cost(self, uid: str, cost: int) -> None:
        self._put(replace(self.pods[uid], deletion_cost=cost))

    def evict(self, pod: Pod, respects_budgets: bool = True) -> bool:
        """Evicts a pod as the Eviction API does, or else deletes it. Returns whether the pod is now terminating."""
        pod = self.pods[pod.uid]
        if pod.deletion_timestamp is not None:
            return True
        if respects_budgets and not self._may_evict(pod):
            return False
        self.delete(pod.uid)
        if not pod.is_daemon_or_static:
            self.on_evicted(pod)
        return True

    def delete(self, uid: str) -> None:
        """Deletes a pod. A bound pod keeps its room until it has stopped."""
        pod = self.pods[uid]
        if not pod.node:
            self.remove(uid)
            return
        self._uncover(pod)
        self._put(replace(pod, deletion_timestamp=self._clock.now() + pod.grace_seconds))
        self._clock.after(min(self._timings.pod_stop, pod.grace_seconds), partial(self.remove, uid))

    def remove(self, uid: str) -> None:
        """Removes a pod that has stopped, if it is still there."""
        pod = self.pods.pop(uid, None)
        if pod is None:
            return
        self._uncover(pod)
        del self._pods_by_node[pod.node][uid]
        if pod.node:
            self._state_nodes.pop(pod.node, None)
            self._note_room()
        else:
            self._waited_seconds += self._age(pod)

    def _new_pod(self, template: Pod) -> Pod:
        uid = f"{self._random.getrandbits(64):016x}"
        return replace(template, name=f"{template.name}-{uid}", uid=uid, created_at=self._clock.now())

    def _put(self, pod: Pod) -> None:
        self.pods[pod.uid] = self._pods_by_node[pod.node][pod.uid] = pod
        self._state_nodes.pop(pod.node, None)

    def _age(self, pod: Pod) -> float:
        return self._clock.now() - (pod.created_at or 0)

    def _make_ready(self, uid: str) -> None:
        if pod := self.pods.get(uid):  # the scheduler does not look at readiness, so its view of the node stays
            self.pods[uid] = self._pods_by_node[pod.node][uid] = replace(pod, unready=False)

    def _note_room(self) -> None:
        if self._pods_by_node[""]:
            self._has_more_room = True
            self._clock.after(0, self._schedule, Turn.SCHEDULER)

    def _schedule(self) -> None:
        """Tries the new pods, and the pending pods too if anything has changed for them."""
        queue = [pod for pod in self.unbound_pods if self._has_more_room or not pod.unschedulable or pod.shape.spreads]
        self._has_more_room = False
        if queue and self.nodes:
            queue.sort(key=lambda pod: -pod.priority)
            snapshot = self.snapshot()
            bindings, queue = KubeScheduler(snapshot, self._scheduler_view(snapshot), queue).schedule(queue)
            for pod, node_name in bindings:
                self.bind(pod.uid, node_name)
        newly_refused = [pod for pod in queue if not pod.unschedulable]
        for pod in newly_refused:
            self._put(replace(pod, unschedulable=True))
        if newly_refused:
            self.on_unschedulable()

    def _scheduler_view(self, snapshot: Snapshot) -> list[StateNode]:
        """Returns the nodes with the taints that they have now. They are shuffled, as ties are broken at random."""
        for name, node in self.nodes.items():
            if name not in self._state_nodes:
                if node.held_until is not None:
                    node = replace(node, taints=(*node.taints, CORDONED))
                self._state_nodes[name] = state_node_of(snapshot, node, None)
        return self._random.sample([self._state_nodes[name] for name in self.nodes], len(self.nodes))

    def _budgets_covering(self, pod: Pod) -> list[int]:
        key = (pod.namespace, *pod.labels.items())
        if key not in self._budgets_by_labels:
            budgets = enumerate(self._budgets)
            self._budgets_by_labels[key] = [index for index, (budget, _) in budgets if budget.covers(pod)]
        return self._budgets_by_labels[key]

    def _uncover(self, pod: Pod) -> None:
        for index in self._budgets_covering(pod):
            self._covered[index].pop(pod.uid, None)

    def _allowed(self, index: int) -> int:
        _, spec = self._budgets[index]
        return allowed_disruptions(spec, [self.pods[uid] for uid in self._covered[index]])

    def _may_evict(self, pod: Pod) -> bool:
        """A pod that has not started yet is in the phase Pending, which no budget protects."""
        covering = self._budgets_covering(pod)
        if pod.unready or pod.is_daemon_or_static or not covering:
            return True
        return len(covering) == 1 and self._allowed(covering[0]) > 0
