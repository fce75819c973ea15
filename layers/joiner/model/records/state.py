"""Everything in the DynamoDB table, as one consistent read returns it."""

from msgspec import Struct

from joiner.model.records.backoffs import Unavailable
from joiner.model.records.base import Census
from joiner.model.records.disruptions import Departure, Disruption
from joiner.model.records.node_claims import Claim, Launch, SeenMemory, TemplateUse
from joiner.model.records.pauses import BRAKE_ID, Brake


class State(Struct, frozen=True):
    """The table's contents."""

    claims: tuple[Claim, ...] = ()
    launches: tuple[Launch, ...] = ()
    disruptions: tuple[Disruption, ...] = ()
    unavailable: tuple[Unavailable, ...] = ()
    seen_memory: tuple[SeenMemory, ...] = ()
    templates: tuple[TemplateUse, ...] = ()
    departures: tuple[Departure, ...] = ()
    brakes: tuple[Brake, ...] = ()  # one at most
    censuses: tuple[Census, ...] = ()  # likewise
    unreadable: tuple[str, ...] = ()  # keys of items in a format that this version does not know

    @property
    def brake(self) -> Brake:
        return self.brakes[0] if self.brakes else Brake(id=BRAKE_ID)
