"""The export workflow: push the main series to the Cluster's OTLP receiver, once a minute.

It has a Lambda of its own and takes no lease, so a slow or dead receiver delays no pass. Gauges are those that
consolidate last saved. Counters are counted from the history, so an outage of the receiver loses no increment.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from joiner import otlp
from joiner.aws.clients import AwsError
from joiner.model.config.deployment import Otlp
from joiner.model.series import ExportState, Labels, Series
from joiner.state import bucket, history_table
from joiner.workflows.reporting import karpenter_series
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_LATE_WRITE_SECONDS = 300  # an item of the history is dated before its write, which may be retried
_MAX_GAUGE_AGE_SECONDS = 300  # older gauges are ended, so that an alert on an absent series goes off
_HEADERS_SECONDS = 300
_SERIES_PER_REQUEST = 250  # about 300 KB before compression


def run(runtime: Runtime) -> None:
    receiver = runtime.config.cluster.deployment.otlp
    if receiver is None:
        return
    aws, bucket_name, now = runtime.aws, runtime.settings.bucket, runtime.clock.now()
    state = _with_new_counts(runtime, bucket.read_export_state(aws, bucket_name) or ExportState(now, now), now)
    saved = bucket.read_gauges(aws, bucket_name)
    gauges = saved.series if saved and now < saved.at + _MAX_GAUGE_AGE_SECONDS else ()
    try:
        _push(runtime, receiver, _requests(runtime.settings.cluster, receiver, state, gauges, now))
    except (otlp.OtlpError, AwsError) as error:
        runtime.telemetry.warning("Metrics not exported", error=str(error))
        runtime.telemetry.count(Metric.EXPORT_FAILURES)
    else:
        state = replace(state, sent_gauges=gauges)
        if receiver.wants_deltas:
            zeros = tuple(replace(series, values={"": 0}) for series in state.counters)
            state = replace(state, counters=zeros, counting_since=now)
    bucket.write_export_state(aws, bucket_name, state)


def _with_new_counts(runtime: Runtime, state: ExportState, now: float) -> ExportState:
    """Returns the state with the history's new entries added to its counters."""
    since = state.read_at - _LATE_WRITE_SECONDS
    items = list(history_table.read(runtime.aws, runtime.settings.history_table, since, now))
    counted = set(state.counted_items)
    new_entries = [entry for item in items if item.id not in counted for entry in item.entries or ()]
    increments = [series for entry in new_entries for series in karpenter_series.increments(entry)]
    totals: dict[tuple[str, Labels], float] = defaultdict(float)
    for series in (*state.counters, *increments):
        totals[series.name, series.labels] += series.values[""]
    counters = tuple(Series(name, labels, {"": total}) for (name, labels), total in totals.items())
    return replace(state, read_at=now, counted_items=tuple(item.id for item in items), counters=counters)


def _requests(
    cluster: str, receiver: Otlp, state: ExportState, gauges: tuple[Series, ...], now: float
) -> Iterator[otlp.Request]:
    """Yields the requests of one push. The counters go last and together, so that no delta is delivered twice."""
    # A receiver of deltas has no stale markers, and might take one for a zero.
    ended = [] if receiver.wants_deltas else _ended(state.sent_gauges, gauges)
    for series, have_ended in ((list(gauges), False), (ended, True)):
        for offset in range(0, len(series), _SERIES_PER_REQUEST):
            request = otlp.Request(cluster, now)
            request.add_gauges(series[offset : offset + _SERIES_PER_REQUEST], have_ended)
            yield request
    request = otlp.Request(cluster, now)
    request.add_counters(state.counters, state.counting_since, receiver.wants_deltas)
    yield request


def _ended(before: Iterable[Series], current: Iterable[Series]) -> list[Series]:
    """Returns the values that were sent before and have no successor, such as those of a node that has gone."""
    current_values = {(series.name, series.labels): series.values for series in current}
    ended = []
    for series in before:
        gone = series.values.keys() - current_values.get((series.name, series.labels), {}).keys()
        if gone:
            ended.append(replace(series, values=dict.fromkeys(sorted(gone), 0)))
    return ended


def _push(runtime: Runtime, receiver: Otlp, requests: Iterable[otlp.Request]) -> None:
    headers = {}
    if name := receiver.headers_parameter:
        headers = runtime.cache.get(name, _HEADERS_SECONDS, partial(_read_headers, runtime, name))
    for request in requests:
        if runtime.clock.now() > runtime.ends_at - otlp.MAX_REQUEST_SECONDS:
            raise otlp.OtlpError(f"{receiver.endpoint} is too slow to take every series within a minute")
        if complaint := request.send(receiver.endpoint, headers):
            runtime.telemetry.warning("Some metrics were dropped by the receiver", why=complaint)


def _read_headers(runtime: Runtime, name: str) -> dict[str, str]:
    response = runtime.aws.call("ssm", "get_parameter", Name=name, WithDecryption=True)
    return otlp.parse_headers(response["Parameter"]["Value"])
