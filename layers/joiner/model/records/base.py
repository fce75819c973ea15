"""The base class of the items in the DynamoDB table, and the one item that has no content."""

from msgspec import Struct

CLAIMS_REBUILT_ID = "census"  # the id of the only ClaimsRebuiltMarker


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An item in the table. Its class decides the item's `kind` key."""

    id: str
    # The revision of the item that this record was read from, for conditional writes. Empty if it was never stored.
    revision: str = ""


class ClaimsRebuiltMarker(Record, frozen=True, kw_only=True):
    """Records that the table has a NodeClaim for every instance.

    A new or emptied table lacks the marker, so its NodeClaims are first rebuilt from the instances' tags.
    """
