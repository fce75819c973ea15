"""A model of kube-scheduler's default placement, which spreads pods out and so can waste a tight plan's room."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, Shape
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.plan import NewNode, Plan
from joiner.model.scenario import Scene
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import Host, load_of
from joiner.planning.disruption.drain_steps import eviction_order
from joiner.planning.scheduling import pod_groups
from joiner.planning.scheduling.existing_nodes import Fleet
from joiner.planning.scheduling.pod_matrix import Demand, as_matrix
from joiner.planning.simulation.node_labels import Forms, Site
from joiner.planning.simulation.topology_filter import Bindings, have_rules


def stranded(scene: Scene, plan: Plan, leaving: Sequence[Host]) -> list[Pod]:
    """The pods that would find no node: in the order of eviction, or if those that can be held up come last."""
    snapshot = scene.snapshot
    # A tainted node still counts as a domain of a spread, until it is deleted.
    drained = [
        dataclasses.replace(host, taints=(*host.taints, DISRUPTED)).with_pods(
            (pod for pod in host.pods if pod.follows_node), snapshot.storage
        )
        for host in leaving
    ]
    new = [_host(snapshot, node, f"(new node {index})") for index, node in enumerate(plan.launch)]
    model = _Scheduler(snapshot, [*scene.hosts, *new, *drained], scene.demand)
    prompt = sorted(scene.demand, key=lambda pod: (pod.is_placeholder, eviction_order(pod)))
    slow = {pod.key for pod in prompt if pod.owner_kind == "StatefulSet" or snapshot.budgets_over(pod)}
    delayed = [pod for pod in prompt if pod.key not in slow] + [pod for pod in prompt[::-1] if pod.key in slow]
    return model.refused(prompt) or (model.refused(delayed) if slow else [])


def _host(snapshot: Snapshot, node: NewNode, name: str) -> Host:
    """With the least room that EC2's choice could leave it."""
    blueprint = snapshot.blueprints[node.pool]
    rooms = [blueprint.room(snapshot.catalog.types[kind]) for kind in {each.instance_type for each in node.offerings}]
    room = {resource: min(each.get(resource, 0) for each in rooms) for resource in rooms[0]}
    own = Forms(snapshot).of(node, node.offerings[0]) | {labels.HOSTNAME: name, labels.NODE_NAME_FIELD: name}
    daemons = tuple(each.pod for each in snapshot.daemon_sets if each.runs_on(own, blueprint.pool.taints))
    return Host(
        name, own, blueprint.pool.taints, room, daemons, Counter(), True, True, load_of(daemons, snapshot.storage)
    )


class _Scheduler:
    """It filters by every hard rule, and scores by LeastAllocated and BalancedAllocation."""

    def __init__(self, snapshot: Snapshot, hosts: list[Host], pods: list[Pod]) -> None:
        self._snapshot, self._hosts, fleet = snapshot, hosts, Fleet(snapshot, hosts)
        self._demand = demand = Demand(
            {want.giving_up_all(): own for want, own in pod_groups.group(snapshot, pods, set()).items()}
        )
        self._want_of = {pod.key: index for index in range(len(demand.wants)) for pod in demand.waiting(index)}
        self._accepting = [fleet.accepting(want) for want in demand.wants]
        self._size = as_matrix((want.needs for want in demand.wants), demand.resources)
        self._free = fleet.free(demand.resources).T.copy()
        self._labels = fleet.labels
        self._whole = np.maximum(as_matrix((host.allocatable for host in hosts), (CPU, MEMORY)), 1).T.copy()

    def refused(self, pods: list[Pod]) -> list[Pod]:
        """It tries a refused pod again once the others have bound."""
        free, sites, bindings = self._free.copy(), *self._bindings({pod.shape for pod in pods})

        def bind(pod: Pod) -> bool:
            size = self._size[want := self._want_of[pod.key]]
            after = free - size[:, None]
            # The two scores add up to the lesser of the two shares left.
            score = np.where(
                self._accepting[want] & (after[size > 0] >= 0).all(0), (after[:2] / self._whole).min(0), -np.inf
            )
            while len(score) and score[host := score.argmax()] > -np.inf:
                if bindings is None or not (rule := next(bindings.broken_rules(pod, sites[host]), None)):
                    free[:, host] -= size
                    if bindings:
                        bindings.bind(pod, sites[host])
                    return True
                domains = self._labels.column(rule.key)[1]
                score[domains == domains[host]] = -np.inf  # the rule would refuse the rest of that domain too
            return False

        while pods and len(refused := [pod for pod in pods if not bind(pod)]) < len(pods):
            pods = refused
        return pods

    def _bindings(self, shapes: set[Shape]) -> tuple[list[Site], Bindings | None]:
        if not have_rules(self._snapshot, shapes):
            return [], None
        sites = [Site(host.name, [host.labels], host.taints) for host in self._hosts]
        bindings = Bindings(self._snapshot, set(sites), shapes)
        for host, site in zip(self._hosts, sites, strict=True):
            bindings.settle(site, host.pods)
        return sites, bindings
