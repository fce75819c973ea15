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
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, state_nodes_of


class LimitUsage(NamedTuple):
    """A node that is bought, as limits, spot shares and commitments count it."""

    pool: str
    limit_usage: Resources
    offering: Offering


@dataclass(frozen=True)
class Scenario:
    snapshot: Snapshot
    pods_to_schedule: list[Pod]
    usage_by_claim: dict[str, LimitUsage]  # by claim
    known_nodes: list[StateNode] | None = None  # in place of the snapshot's
    slots_taken: tuple[str, ...] = ()  # a reservation's id for each node that an earlier plan would launch there
    is_what_if: bool = False  # whether the pods in `demand` are running, and would be moved by choice
    spot_caps: Mapping[str, int] = field(default_factory=dict)  # by pool, in millicores

    @cached_property
    def state_nodes(self) -> list[StateNode]:
        return state_nodes_of(self.snapshot) if self.known_nodes is None else self.known_nodes

    @cached_property
    def coverage(self) -> Coverage:
        return coverage(self.snapshot.commitments, self.offerings(), self.snapshot.catalog)

    def offerings(self) -> Iterator[Offering]:
        return (each.offering for each in self.usage_by_claim.values())

    def nodes_in(self, pool: str) -> list[LimitUsage]:
        return [each for each in self.usage_by_claim.values() if each.pool == pool]


def scenario_of(snapshot: Snapshot) -> Scenario:
    """Claims in flight count against limits. Leaving nodes do not, so that a full pool can still replace them."""
    staying = (claim for claim in snapshot.state.claims if claim.instance_id not in snapshot.leaving)
    return Scenario(snapshot, snapshot.pods_to_schedule, {claim.id: usage_of_claim(claim) for claim in staying})


def usage_of_claim(claim: NodeClaim) -> LimitUsage:
    offering = claim.offering or Offering("", "", claim.labels.get(labels.CAPACITY_TYPE, ON_DEMAND), 0)
    return LimitUsage(claim.pool, claim.limit_usage, offering)
