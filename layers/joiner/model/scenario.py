"""Scenarios: the input to one scheduling run, which is the cluster as it is, or as it would be without some nodes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from joiner.model.config.pricing import Coverage, coverage
from joiner.model.ec2.catalog import ON_DEMAND, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.requirements import Term
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, state_nodes_of


class LimitUsage(NamedTuple):
    """One launched node, as limits, spot shares and commitments count it."""

    pool: str
    limit_usage: Resources
    offering: Offering


@dataclass(frozen=True)
class Scenario:
    """The pods to schedule, and the nodes and limit usage to schedule them against."""

    snapshot: Snapshot
    pods_to_schedule: list[Pod]
    usage_by_claim: dict[str, LimitUsage]  # the nodes that count against limits, by NodeClaim id
    state_nodes_override: list[StateNode] | None = None  # the existing nodes, if they differ from the snapshot's
    # A capacity reservation's id, once for each node that an earlier plan launches in it.
    reservation_slots_taken: tuple[str, ...] = ()
    is_what_if: bool = False  # whether the pods to schedule are running, and would be evicted by choice
    spot_caps: Mapping[str, int] = field(default_factory=dict)  # the most spot millicores, by pool
    max_launch_cost: float = math.inf  # in dollars an hour; planning stops once the new nodes are sure to cost more
    gang: GangRef | None = None  # the gang that all the pods to schedule are of
    gang_requirements: Term = ()  # of the nodes of those pods, such as their one zone

    @cached_property
    def state_nodes(self) -> list[StateNode]:
        """The existing nodes, including those that are still being launched."""
        return state_nodes_of(self.snapshot) if self.state_nodes_override is None else self.state_nodes_override

    @cached_property
    def coverage(self) -> Coverage:
        """What the commitments save on the launched nodes, and how much of each is left for new nodes."""
        return coverage(self.snapshot.commitments, self.offerings(), self.snapshot.catalog)

    def offerings(self) -> Iterator[Offering]:
        """Returns the offering of each node that counts against limits."""
        return (usage.offering for usage in self.usage_by_claim.values())

    def usage_in_pool(self, pool: str) -> list[LimitUsage]:
        """Returns the usage of each node that counts against the pool's limits."""
        return [usage for usage in self.usage_by_claim.values() if usage.pool == pool]


def scenario_of(snapshot: Snapshot) -> Scenario:
    """Returns the scenario of the cluster as it is.

    NodeClaims that are still launching count against limits, and so do standby nodes until they have stopped. Leaving
    nodes do not, so that a pool at its limit can still replace them.
    """
    running = (claim for claim in snapshot.state.all_claims if claim.phase is not NodeClaimPhase.STOPPED)
    staying = (claim for claim in running if claim.instance_id not in snapshot.leaving)
    return Scenario(snapshot, snapshot.pods_to_schedule, {claim.id: usage_of_claim(claim) for claim in staying})


def usage_of_claim(claim: NodeClaim) -> LimitUsage:
    """Returns a NodeClaim's usage. Until EC2 has chosen an offering, only the capacity type of that is known."""
    offering = claim.offering or Offering("", "", claim.labels.get(labels.CAPACITY_TYPE, ON_DEMAND), 0)
    return LimitUsage(claim.pool, claim.limit_usage, offering)
