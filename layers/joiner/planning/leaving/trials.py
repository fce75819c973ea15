"""What would happen without some nodes: the provisioning pipeline, run on a scene that lacks them."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec.structs import replace

from joiner.model.hosts import Host, host_of
from joiner.model.plan import Plan
from joiner.model.pods import Pod
from joiner.model.scene import Scene
from joiner.planning import claims
from joiner.planning.checking.binding import play
from joiner.planning.leaving.candidates import Candidate
from joiner.planning.menu import Shop
from joiner.planning.provisioning import provision


class Trials:
    """Starts from a scene in which `done` has been carried out, so that no room is given away twice."""

    def __init__(self, before: Scene, shop: Shop, done: Plan) -> None:
        self.snapshot, self._before, self.shop, self.done = before.snapshot, before, shop, done
        self.patience = shop.patience

    def without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> tuple[Scene, Plan]:
        """The hosts named in `closed` take no pod."""
        scene = self.scene_without(group, closed)
        return scene, provision(scene, self.shop)

    def scene_without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> Scene:
        names, ids = {each.node.name for each in group}, {each.claim.id for each in group}
        hosts = [
            dataclasses.replace(host, is_open=False) if host.name in closed else host
            for host in self._scene.hosts
            if host.name not in names
        ]
        charges = {claim: charge for claim, charge in self._scene.charges.items() if claim not in ids}
        return Scene(
            self.snapshot, [pod for each in group for pod in each.movers], charges, hosts, self._scene.slots_taken
        )

    def topped_up(self, scene: Scene, plan: Plan, pods: list[Pod]) -> Plan | None:
        """The plan with further nodes for these pods, if any can be had."""
        keys = {pod.key for pod in pods}

        def others(own: Sequence[Pod]) -> tuple[Pod, ...]:
            return tuple(pod for pod in own if pod.key not in keys)

        launch = tuple(replace(node, pods=own) for node in plan.launch if (own := others(node.pods)))
        place = tuple(replace(each, pods=own) for each in plan.place if (own := others(each.pods)))
        rest = self.after(scene, without := replace(plan, launch=launch, place=place))._scene
        closed = [dataclasses.replace(host, is_open=False) for host in rest.hosts]
        extra = provision(Scene(self.snapshot, pods, rest.charges, closed, rest.slots_taken), self.shop)
        whole = replace(without, launch=launch + extra.launch, order=others(plan.order) + extra.order)
        return None if extra.unschedulable or play(scene, whole).refused else whole

    def after(self, scene: Scene, plan: Plan) -> "Trials":
        return Trials(scene, self.shop, plan)

    def hosts_of(self, group: Sequence[Candidate]) -> list[Host]:
        return [self._hosts[each.node.name] for each in group]

    @cached_property
    def _hosts(self) -> dict[str, Host]:
        return {host.name: host for host in self._scene.hosts}

    @cached_property
    def _scene(self) -> Scene:
        """Only ready nodes are open: a pod is not evicted for room that may never come."""
        snapshot, arrivals = self.snapshot, {each.node: each.pods for each in self.done.place}
        hosts, charges = list(self._before.hosts), dict(self._before.charges)
        for node in self.done.launch:
            claim = claims.planned(snapshot, node, f"(for {node.pods[0].key})", "", snapshot.now)
            hosts.append(host_of(snapshot, None, claim))
            arrivals[claim.id], charges[claim.id] = node.pods, (claim.pool, claim.charge)
        for index, host in enumerate(hosts):
            if host.name in arrivals:
                hosts[index] = host.with_pods((*host.pods, *arrivals[host.name]), snapshot.storage)
            if host.held or host.is_open != host.is_ready:
                hosts[index] = dataclasses.replace(hosts[index], held=Counter(), is_open=host.is_ready)
        slots = filter(None, (node.offerings[0].reservation for node in self.done.launch))
        return Scene(snapshot, [], charges, hosts, (*self._before.slots_taken, *slots))
