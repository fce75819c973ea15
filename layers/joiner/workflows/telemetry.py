"""Structured logs and CloudWatch metrics. No caller passes a payload."""

import json
import logging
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
    PAUSES = "Pauses"
    FORMULA_PRICES = "FormulaPrices"
    CATALOG_REFRESH_FAILURES = "CatalogRefreshFailures"
    MALFORMED_EVENTS = "MalformedEvents"
    UNREADABLE_ITEMS = "UnreadableItems"


class Telemetry:
    """One per invocation."""

    def __init__(self, cluster: str, function: str, request_id: str, stream: TextIO) -> None:
        self._cluster, self._stream = cluster, stream
        self._values: dict[Metric, float] = {}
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

    def count(self, metric: Metric, amount: float = 1) -> None:
        self._values[metric] = self._values.get(metric, 0) + amount

    def gauge(self, metric: Metric, value: float) -> None:
        self._values[metric] = value

    def flush(self) -> None:
        if not self._values:
            return
        metrics = EphemeralMetrics(namespace=NAMESPACE)
        metrics.add_dimension("Cluster", self._cluster)
        for metric, value in self._values.items():
            metrics.add_metric(metric.value, MetricUnit.Count, value)
        self._stream.write(json.dumps(metrics.serialize_metric_set()) + "\n")
        self._stream.flush()
        self._values.clear()
