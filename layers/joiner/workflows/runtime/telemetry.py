"""Structured logs and CloudWatch metrics, both written as JSON lines.

No caller may log a payload, such as an event or a pod, because payloads can hold secrets.
"""

import json
import logging
from collections import defaultdict
from enum import StrEnum, unique
from typing import TextIO

from aws_lambda_powertools.logging.formatter import LambdaPowertoolsFormatter
from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit

NAMESPACE = "Joiner"


@unique
class Metric(StrEnum):
    """The CloudWatch metrics that Joiner publishes."""

    PENDING_PODS = "PendingPods"
    UNSCHEDULABLE_PODS = "UnschedulablePods"
    NODES_LAUNCHED = "NodesLaunched"
    NODES_REMOVED = "NodesRemoved"
    NODES_NOT_JOINING = "NodesNotJoining"
    LAUNCH_ERRORS = "LaunchErrors"
    INTERRUPTIONS = "Interruptions"
    OVERDUE = "Overdue"
    REMOVALS_CALLED_OFF = "RemovalsCalledOff"
    EXPIRY_OVERDUE = "ExpiryOverdue"
    UNHEALTHY_NODES = "UnhealthyNodes"
    REPAIRS_HALTED = "RepairsHalted"
    ORPHANS = "Orphans"
    LONGEST_WAIT = "LongestWait"
    TIME_TO_LAUNCH = "TimeToLaunch"
    TIME_TO_READY = "TimeToReady"
    NODES = "Nodes"
    HOURLY_COST = "HourlyCost"
    LIMIT_USE = "LimitUse"
    BUDGET_LEFT = "BudgetLeft"
    DISRUPTIONS = "Disruptions"
    PAUSES = "Pauses"
    FORMULA_PRICES = "FormulaPrices"
    CATALOG_REFRESH_FAILURES = "CatalogRefreshFailures"
    MALFORMED_EVENTS = "MalformedEvents"
    UNREADABLE_ITEMS = "UnreadableItems"
    FAILED_LAUNCHES = "FailedLaunches"
    OBJECTS_SET_ASIDE = "ObjectsSetAside"
    EXPORT_FAILURES = "ExportFailures"
    STANDBY_NODES = "StandbyNodes"
    STANDBY_HOURLY_COST = "StandbyHourlyCost"


# For each function, a metric that every finished pass reports, so that missing data means the function has stopped.
HEARTBEATS = {"provision": Metric.PENDING_PODS, "consolidate": Metric.NODES}
# Every other metric is a count.
_UNITS = {
    Metric.LONGEST_WAIT: MetricUnit.Seconds,
    Metric.TIME_TO_LAUNCH: MetricUnit.Seconds,
    Metric.TIME_TO_READY: MetricUnit.Seconds,
    Metric.LIMIT_USE: MetricUnit.Percent,
    Metric.HOURLY_COST: MetricUnit.NoUnit,
    Metric.STANDBY_HOURLY_COST: MetricUnit.NoUnit,
}
_MAX_SAMPLES = 99  # an embedded metric record holds at most 100 values of a metric

_Dimensions = tuple[tuple[str, str], ...]  # the names and values of a metric's dimensions, other than Cluster


class Telemetry:
    """The logs and metrics of one invocation. Logs are written at once, and metrics by `flush`."""

    def __init__(self, cluster: str, function: str, request_id: str, stream: TextIO) -> None:
        self._cluster = cluster
        self._stream = stream
        self._values: dict[_Dimensions, dict[Metric, list[float]]] = defaultdict(dict)
        handler = logging.StreamHandler(stream)
        handler.setFormatter(
            LambdaPowertoolsFormatter(utc=True, location=None, service=function, request_id=request_id)
        )
        self._logger = logging.Logger(function)  # not from getLogger, so that invocations share no handler
        self._logger.addHandler(handler)

    def info(self, message: str, **fields: object) -> None:
        self._logger.info(message, extra=fields)

    def warning(self, message: str, **fields: object) -> None:
        self._logger.warning(message, extra=fields)

    def count(self, metric: Metric, amount: float = 1, **dimensions: str) -> None:
        """Adds to the metric's total for this invocation."""
        values = self._values[tuple(dimensions.items())]
        values[metric] = [sum(values.get(metric, ())) + amount]

    def gauge(self, metric: Metric, value: float, **dimensions: str) -> None:
        """Sets the metric's value. The invocation's last value is the one published."""
        self._values[tuple(dimensions.items())][metric] = [value]

    def sample(self, metric: Metric, value: float) -> None:
        """Records one of several values of a metric, such as a latency. Values beyond the limit are dropped."""
        samples = self._values[()].setdefault(metric, [])
        if len(samples) < _MAX_SAMPLES:
            samples.append(value)

    def flush(self) -> None:
        """Writes the metrics in CloudWatch's embedded metric format, one line for each set of dimensions."""
        for dimensions, values in self._values.items():
            metrics = EphemeralMetrics(namespace=NAMESPACE)
            for name, text in (("Cluster", self._cluster), *dimensions):
                metrics.add_dimension(name, text)
            for metric, samples in values.items():
                for value in samples:
                    metrics.add_metric(metric.value, _UNITS.get(metric, MetricUnit.Count), value)
            self._stream.write(json.dumps(metrics.serialize_metric_set()) + "\n")
        self._stream.flush()
        self._values.clear()
