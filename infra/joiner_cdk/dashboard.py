"""The CloudWatch dashboard."""

from typing import Any

from aws_cdk import Duration, aws_cloudwatch
from constructs import Construct

from joiner.model.config.cluster import Config
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT
from joiner.workflows.runtime.telemetry import NAMESPACE, Metric


def metric(cluster: str, name: Metric, statistic: str, label: str | None = None, **dimension: str) -> Any:
    """Returns one of Joiner's metrics for the cluster, in five-minute periods. `dimension` narrows the metric."""
    return aws_cloudwatch.Metric(
        namespace=NAMESPACE,
        metric_name=name.value,
        dimensions_map={"Cluster": cluster, **dimension},
        statistic=statistic,
        label=label,
        period=Duration.minutes(5),
    )


def _search(cluster: str, name: Metric, dimension: str, statistic: str) -> Any:
    """Returns an expression that graphs the metric for every value of `dimension` that CloudWatch has seen."""
    query = f'{{{NAMESPACE},Cluster,{dimension}}} MetricName="{name}" Cluster="{cluster}"'
    return aws_cloudwatch.MathExpression(expression=f"SEARCH('{query}', '{statistic}', 300)", label="")


class Dashboard(Construct):
    """A dashboard with the state of the alarms above graphs of the cluster's metrics."""

    def __init__(self, scope: Construct, id: str, config: Config, alarms: list[Any]) -> None:
        super().__init__(scope, id)
        cluster = config.cluster.name
        pools = [pool.name for pool in config.pools]
        has_reservations = any(node_class.reservations for node_class in config.classes.values())
        capacity_types = [SPOT, ON_DEMAND, RESERVED] if has_reservations else [SPOT, ON_DEMAND]

        def cluster_wide(statistic: str, *names: Metric) -> list[Any]:
            return [metric(cluster, name, statistic) for name in names]

        def by_dimension(name: Metric, dimension: str, values: list[str], statistic: str = "Maximum") -> list[Any]:
            if dimension == "Pool" and config.cluster.live_pools:  # live pools' names are unknown at synthesis
                return [_search(cluster, name, dimension, statistic)]
            return [metric(cluster, name, statistic, value, **{dimension: value}) for value in values]

        def percentiles(name: Metric) -> list[Any]:
            return [metric(cluster, name, statistic, statistic) for statistic in ("p50", "p95")]

        charts = {
            "Pending pods": cluster_wide("Maximum", Metric.PENDING_PODS, Metric.UNSCHEDULABLE_PODS),
            "Seconds from pending to launch": percentiles(Metric.TIME_TO_LAUNCH),
            "Seconds from launch to Ready": percentiles(Metric.TIME_TO_READY),
            "Nodes by pool": by_dimension(Metric.NODES, "Pool", pools),
            "Nodes by capacity type": by_dimension(Metric.NODES, "CapacityType", capacity_types),
            "Use of the tightest limit, %": cluster_wide("Maximum", Metric.LIMIT_USE)
            + by_dimension(Metric.LIMIT_USE, "Pool", pools),
            "Dollars an hour by pool": by_dimension(Metric.HOURLY_COST, "Pool", pools),
            "Dollars an hour by capacity type": by_dimension(Metric.HOURLY_COST, "CapacityType", capacity_types),
            "Disruptions by reason": [_search(cluster, Metric.DISRUPTIONS, "Reason", "Sum")],
            "Nodes that the budgets would still let go": by_dimension(Metric.BUDGET_LEFT, "Pool", pools, "Minimum"),
            "Interruptions": cluster_wide("Sum", Metric.INTERRUPTIONS)
            + cluster_wide("Maximum", Metric.UNHEALTHY_NODES),
            "Launches": cluster_wide(
                "Sum", Metric.NODES_LAUNCHED, Metric.LAUNCH_ERRORS, Metric.NODES_NOT_JOINING, Metric.FAILED_LAUNCHES
            ),
        }
        if config.cluster.standby:
            charts["Standby nodes that can be started"] = cluster_wide("Minimum", Metric.STANDBY_NODES)
            charts["Dollars an hour for standby nodes"] = cluster_wide("Maximum", Metric.STANDBY_HOURLY_COST)
        graphs = [aws_cloudwatch.GraphWidget(title=title, left=lines, width=8) for title, lines in charts.items()]
        alarm_status = aws_cloudwatch.AlarmStatusWidget(title=f"Joiner: {cluster}", alarms=alarms, width=24, height=2)
        aws_cloudwatch.Dashboard(self, "Dashboard", widgets=[[alarm_status], graphs])
