"""What everything in the table has in common."""

from msgspec import Struct

CLAIMS_REBUILT_ID = "census"


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    revision: str = ""  # of the stored item that this was read from; empty if it was never stored


class ClaimsRebuiltMarker(Record, frozen=True, kw_only=True):
    """Says that the table has a claim for every instance. A new or emptied table lacks it."""
