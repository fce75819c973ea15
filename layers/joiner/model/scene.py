"""What one plan starts from: the cluster as it is, or as it would be without some nodes."""

from dataclasses import dataclass
from functools import cached_property

from joiner.model.hosts import Host, hosts_of
from joiner.model.pods import Pod
from joiner.model.quantities import Resources
from joiner.model.snapshot import Snapshot


@dataclass(frozen=True)
class Scene:
    snapshot: Snapshot
    demand: list[Pod]
    charges: dict[str, tuple[str, Resources]]  # by claim: the pool and the amounts that count against limits
    supposed_hosts: list[Host] | None = None  # where the pods in `demand` are running, and would be moved by choice
    slots_taken: tuple[str, ...] = ()  # a reservation's id for each node that an earlier move would launch there

    @cached_property
    def hosts(self) -> list[Host]:
        return hosts_of(self.snapshot) if self.supposed_hosts is None else self.supposed_hosts

    @property
    def is_supposed(self) -> bool:
        return self.supposed_hosts is not None


def scene_of(snapshot: Snapshot) -> Scene:
    """Claims in flight count against limits. Leaving nodes do not, so that a full pool can still replace them."""
    staying = (claim for claim in snapshot.state.claims if claim.instance_id not in snapshot.leaving)
    return Scene(snapshot, snapshot.demand, {claim.id: (claim.pool, claim.charge) for claim in staying})
