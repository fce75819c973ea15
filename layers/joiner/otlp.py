"""Pushing metrics to an OpenTelemetry receiver, as OTLP over HTTP."""

import gzip
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import unquote

import urllib3
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.metrics.v1.metrics_pb2 import NumberDataPoint

from joiner.model.series import Series

MAX_REQUEST_SECONDS = 15

_TIMEOUT = urllib3.Timeout(connect=3, read=10)
_MAX_RESPONSE_BYTES = 10_000
_MAX_MESSAGE_LENGTH = 300
_HEADER = re.compile(r"([A-Za-z0-9_-]+)=([ -~]*)")


class OtlpError(Exception):
    """The receiver could not be reached, or refused the metrics. The message never holds a header's value."""


def parse_headers(text: str) -> dict[str, str]:
    """Returns the headers in the format of OTEL_EXPORTER_OTLP_HEADERS, which is name=value,name=value."""
    matches = [_HEADER.fullmatch(unquote(entry.strip())) for entry in text.split(",")]
    if not all(matches):
        raise OtlpError("headersParameter does not hold headers; write them as name=value,name=value")
    return {match[1]: match[2] for match in matches if match}


class Request:
    """One export request, whose points all have the same time."""

    def __init__(self, cluster: str, now: float) -> None:
        self._cluster = cluster
        self._now = now
        self._message = ExportMetricsServiceRequest()
        resource_metrics = self._message.resource_metrics.add()
        # Prometheus makes the labels `job` and `instance` of these. Dashboards and alerts select that job.
        service = {"service.name": "karpenter", "service.instance.id": f"joiner/{cluster}"}
        resource_metrics.resource.attributes.extend(_attributes(service.items()))
        self._scope = resource_metrics.scope_metrics.add(scope={"name": "joiner"})
        self._metrics: dict[str, metrics_pb2.Metric] = {}

    def add_gauges(self, gauges: Iterable[Series], have_ended: bool = False) -> None:
        """Adds gauges. One that has ended goes stale in Prometheus at once, and not after five minutes."""
        for series in gauges:
            points = self._points(series)
            for point in points if have_ended else ():
                point.flags = metrics_pb2.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK
            if points:
                self._metric(series.name).gauge.data_points.extend(points)

    def add_counters(self, counters: Iterable[Series], since: float, are_deltas: bool) -> None:
        for series in counters:
            points = self._points(series)
            for point in points:
                point.start_time_unix_nano = int(since * 1e9)
            total = self._metric(series.name).sum
            total.is_monotonic = True
            total.aggregation_temporality = (
                metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
                if are_deltas
                else metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
            )
            total.data_points.extend(points)

    def send(self, endpoint: str, headers: Mapping[str, str]) -> str:
        """Posts the request, unless it is empty. Returns what the receiver says of any points that it dropped."""
        if not self._metrics:
            return ""
        body = gzip.compress(self._message.SerializeToString(), compresslevel=3)
        all_headers = {**headers, "Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}
        try:
            # A redirect is not followed, as it would take the credentials elsewhere. The next push is the retry.
            with urllib3.PoolManager(timeout=_TIMEOUT, retries=False) as pool:
                response = pool.request("POST", endpoint, body=body, headers=all_headers, preload_content=False)
                with response:
                    content = response.read(_MAX_RESPONSE_BYTES)
        except urllib3.exceptions.HTTPError as error:
            raise OtlpError(f"cannot reach {endpoint}: {error}") from None
        if not 200 <= response.status < 300:
            raise OtlpError(f"{endpoint} answered {response.status}: {_without(content, list(headers.values()))}")
        try:
            return ExportMetricsServiceResponse.FromString(content).partial_success.error_message[:_MAX_MESSAGE_LENGTH]
        except DecodeError:  # some receivers answer with JSON or text
            return ""

    def _metric(self, name: str) -> metrics_pb2.Metric:
        if name not in self._metrics:
            self._metrics[name] = self._scope.metrics.add(name=name)
        return self._metrics[name]

    def _points(self, series: Series) -> list[NumberDataPoint]:
        shared = _attributes((("cluster", self._cluster), *series.labels))
        return [
            NumberDataPoint(
                attributes=shared + _attributes([("resource_type", resource_type)]),
                time_unix_nano=int(self._now * 1e9),
                as_double=value,
            )
            for resource_type, value in series.values.items()
        ]


def _attributes(labels: Iterable[tuple[str, str]]) -> list[KeyValue]:
    return [KeyValue(key=name, value=AnyValue(string_value=value)) for name, value in labels if value]


def _without(content: bytes, secrets: Sequence[str]) -> str:
    """Returns the start of an error response. It may quote the request's credentials, so those are taken out."""
    text = content.decode(errors="replace")
    for word in (word for secret in secrets for word in secret.split()):
        text = text.replace(word, "***")
    return text[:_MAX_MESSAGE_LENGTH].strip()
