"""What would happen without some nodes: the provisioning pipeline, run on a scene that lacks them."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan
from joiner.model.scenario import Scene
from joiner.model.state_nodes import Host, remnant_of
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.provisioning import chaining
from joiner.planning.provisioning.provisioner import provision
from joiner.planning.scheduling.pool_options import Shop


class Trials:
    """Starts from a scene in which `done` has been carried out, so that no room is given away twice."""

    def __init__(self, before: Scene, shop: Shop, done: Plan) -> None:
        self.snapshot, self._before, self.shop, self.done = before.snapshot, before, shop, done
        self.patience = shop.patience

    def without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> tuple[Scene, Plan]:
        """The hosts named in `closed` take no pod."""
        scene = self.scene_without(group, closed)
        return scene, provision(scene, self.shop)

    def moving(self, pods: list[Pod], closed: Collection[str]) -> tuple[Scene, Plan]:
        """For pods that leave nodes which stay."""
        scene = dataclasses.replace(self.scene_without((), closed), demand=pods)
        return scene, provision(scene, self.shop)

    def scene_without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> Scene:
        names, ids = {each.node.name for each in group}, {each.claim.id for each in group}
        hosts = [
            dataclasses.replace(host, is_open=False) if host.name in closed else host
            for host in self.scene.hosts
            if host.name not in names
        ]
        hosts += filter(None, (remnant_of(self.snapshot, host) for host in self.scene.hosts if host.name in names))
        holdings = {claim: each for claim, each in self.scene.holdings.items() if claim not in ids}
        pods = [pod for each in group for pod in each.movers]
        return dataclasses.replace(self.scene, demand=pods, holdings=holdings, known_hosts=hosts)

    def topped_up(self, scene: Scene, plan: Plan, pods: list[Pod]) -> Plan | None:
        """The plan with further nodes for these pods, if any can be had."""
        keys = {pod.key for pod in pods}

        def others(own: Sequence[Pod]) -> tuple[Pod, ...]:
            return tuple(pod for pod in own if pod.key not in keys)

        launch = tuple(replace(node, pods=own) for node in plan.launch if (own := others(node.pods)))
        place = tuple(replace(each, pods=own) for each in plan.place if (own := others(each.pods)))
        rest = replace(plan, launch=launch, place=place, order=others(plan.order))
        extra = provision(chaining.closed(chaining.after(scene, rest, pods)), self.shop)
        return None if extra.unschedulable else chaining.joined(scene, rest, replace(extra, lower_bound=0))

    def after(self, scene: Scene, plan: Plan) -> "Trials":
        return Trials(scene, self.shop, plan)

    def hosts_of(self, group: Sequence[Candidate]) -> list[Host]:
        return [self._hosts[each.node.name] for each in group]

    @cached_property
    def scene(self) -> Scene:
        """Only ready nodes are open: a pod is not evicted for room that may never come, or that is about to go."""
        snapshot, scene = self.snapshot, chaining.after(self._before, self.done, [])
        hosts = list(scene.hosts)
        for index, host in enumerate(hosts):
            is_going = host.labels.get(labels.ZONE) in snapshot.left_zones
            is_going = is_going or host.labels.get(labels.NODE_POOL) in snapshot.asleep
            if host.held or host.is_open != (host.is_ready and not is_going):
                hosts[index] = dataclasses.replace(host, held=Counter(), is_open=host.is_ready and not is_going)
        return dataclasses.replace(scene, known_hosts=hosts, is_supposed=True)

    @cached_property
    def _hosts(self) -> dict[str, Host]:
        return {host.name: host for host in self.scene.hosts}
