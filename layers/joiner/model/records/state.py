"""Everything in the DynamoDB table, as one consistent read returns it."""

from msgspec import Struct, field

from joiner.model.records.backoffs import BackOff
from joiner.model.records.base import ClaimsRebuiltMarker
from joiner.model.records.disruptions import Disruption, DisruptionPhase, RemovedNode
from joiner.model.records.node_claims import (
    Launch,
    LaunchTemplateUse,
    NodeClaim,
    ObservedDevices,
    ObservedLabels,
    ObservedMemory,
    ObservedResources,
)
from joiner.model.records.pauses import PAUSES_ID, Pauses


class State(Struct, frozen=True):
    """The table's records, by kind."""

    claims: tuple[NodeClaim, ...] = ()  # without those of standby nodes, which run no pods
    launches: tuple[Launch, ...] = ()
    disruptions: tuple[Disruption, ...] = ()
    backoffs: tuple[BackOff, ...] = field(default=(), name="unavailable")
    seen_memory: tuple[ObservedMemory, ...] = ()
    templates: tuple[LaunchTemplateUse, ...] = ()  # when each launch template was last needed
    removed_nodes: tuple[RemovedNode, ...] = field(default=(), name="departures")
    pause_records: tuple[Pauses, ...] = field(default=(), name="brakes")  # one at most
    rebuilt_markers: tuple[ClaimsRebuiltMarker, ...] = field(default=(), name="censuses")  # one at most
    seen_labels: tuple[ObservedLabels, ...] = ()
    unreadable: tuple[str, ...] = ()  # the keys of items whose kind or format this version does not know
    seen_resources: tuple[ObservedResources, ...] = ()
    standby_claims: tuple[NodeClaim, ...] = ()
    seen_devices: tuple[ObservedDevices, ...] = ()

    @property
    def all_claims(self) -> tuple[NodeClaim, ...]:
        return *self.claims, *self.standby_claims

    @property
    def doomed_instance_ids(self) -> set[str]:
        """The instances that will end whatever happens next, and so need no further disruption."""
        return {
            disruption.target.instance_id
            for disruption in self.disruptions
            if disruption.reason.rules.forced or disruption.phase is DisruptionPhase.TERMINATING
        }

    @property
    def pauses(self) -> Pauses:
        """The Pauses record, or an empty one if none is stored."""
        return self.pause_records[0] if self.pause_records else Pauses(id=PAUSES_ID)
