"""Structured logs and CloudWatch metrics. No caller passes a payload."""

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


_UNITS = dict.fromkeys((Metric.LONGEST_WAIT, Metric.TIME_TO_LAUNCH, Metric.TIME_TO_READY), MetricUnit.Seconds)
_UNITS |= {Metric.LIMIT_USE: MetricUnit.Percent, Metric.HOURLY_COST: MetricUnit.NoUnit}
_SAMPLES = 99  # a record holds 100 values of a metric

_Dimension = tuple[tuple[str, str], ...]  # beside the cluster


class Telemetry:
    """One per invocation."""

    def __init__(self, cluster: str, function: str, request_id: str, stream: TextIO) -> None:
        self._cluster, self._stream = cluster, stream
        self._values: dict[_Dimension, dict[Metric, list[float]]] = defaultdict(dict)
        handler = logging.StreamHandler(stream)
        handler.setFormatter(
            LambdaPowertoolsFormatter(utc=True, location=None, service=function, request_id=request_id)
        )
        self._logger = logging.Logger(function)  # unregistered, so that it shares nothing with another invocation's
        self._logger.addHandler(handler)

    def info(self, message: str, **fields: object) -> None:
        self._logger.info(message, extra=fields)

    def warning(self, message: str, **fields: object) -> None:
        self._logger.warning(message, extra=fields)

    def count(self, metric: Metric, amount: float = 1, **dimension: str) -> None:
        self._values[tuple(dimension.items())].setdefault(metric, [0])[0] += amount

    def gauge(self, metric: Metric, value: float, **dimension: str) -> None:
        self._values[tuple(dimension.items())][metric] = [value]

    def sample(self, metric: Metric, value: float) -> None:
        if len(samples := self._values[()].setdefault(metric, [])) < _SAMPLES:
            samples.append(value)

    def flush(self) -> None:
        for dimension, values in self._values.items():
            metrics = EphemeralMetrics(namespace=NAMESPACE)
            for name, text in (("Cluster", self._cluster), *dimension):
                metrics.add_dimension(name, text)
            for metric, samples in values.items():
                for value in samples:
                    metrics.add_metric(metric.value, _UNITS.get(metric, MetricUnit.Count), value)
            self._stream.write(json.dumps(metrics.serialize_metric_set()) + "\n")
        self._stream.flush()
        self._values.clear()
