"""What one plan starts from: the cluster as it is, or as it would be without some nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from joiner.model.config.pricing import Coverage, coverage
from joiner.model.ec2.catalog import ON_DEMAND, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import Resources
from joiner.model.records.node_claims import Claim
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import Host, hosts_of


class Holding(NamedTuple):
    """A node that is bought, as limits, spot shares and commitments count it."""

    pool: str
    charge: Resources
    offering: Offering


@dataclass(frozen=True)
class Scene:
    snapshot: Snapshot
    demand: list[Pod]
    holdings: dict[str, Holding]  # by claim
    known_hosts: list[Host] | None = None  # in place of the snapshot's
    slots_taken: tuple[str, ...] = ()  # a reservation's id for each node that an earlier plan would launch there
    is_supposed: bool = False  # whether the pods in `demand` are running, and would be moved by choice
    spot_caps: Mapping[str, int] = field(default_factory=dict)  # by pool, in millicores

    @cached_property
    def hosts(self) -> list[Host]:
        return hosts_of(self.snapshot) if self.known_hosts is None else self.known_hosts

    @cached_property
    def coverage(self) -> Coverage:
        return coverage(self.snapshot.commitments, self.offerings(), self.snapshot.catalog)

    def offerings(self) -> Iterator[Offering]:
        return (each.offering for each in self.holdings.values())

    def nodes_in(self, pool: str) -> list[Holding]:
        return [each for each in self.holdings.values() if each.pool == pool]


def scene_of(snapshot: Snapshot) -> Scene:
    """Claims in flight count against limits. Leaving nodes do not, so that a full pool can still replace them."""
    staying = (claim for claim in snapshot.state.claims if claim.instance_id not in snapshot.leaving)
    return Scene(snapshot, snapshot.demand, {claim.id: holding_of(claim) for claim in staying})


def holding_of(claim: Claim) -> Holding:
    offering = claim.offering or Offering("", "", claim.labels.get(labels.CAPACITY_TYPE, ON_DEMAND), 0)
    return Holding(claim.pool, claim.charge, offering)
