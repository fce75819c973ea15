"""The series that are pushed over OTLP, and what is kept of them in the bucket between two pushes."""

from msgspec import Struct

Labels = tuple[tuple[str, str], ...]  # names and values


class Series(Struct, frozen=True, array_like=True):
    """The values of one metric for one set of labels."""

    name: str
    labels: Labels
    values: dict[str, float]  # by the label `resource_type`; a metric without that label has the one key ""


class Gauges(Struct, frozen=True):
    """The gauges of one pass of consolidate."""

    at: float  # the time of the pass
    series: tuple[Series, ...]
    format: int = 1


class ExportState(Struct, frozen=True):
    """What the export function remembers. A counter has to outlive the Lambda's container."""

    counting_since: float  # when the counters were last zero
    read_at: float  # when the history was last read
    counted_items: tuple[str, ...] = ()  # the ids of the history's newest items, which are read again
    counters: tuple[Series, ...] = ()
    sent_gauges: tuple[Series, ...] = ()  # those that the receiver has, so that it can be told when one ends
    format: int = 1
