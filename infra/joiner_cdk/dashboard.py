"""The CloudWatch dashboard."""

from typing import Any

from aws_cdk import Duration, aws_cloudwatch
from constructs import Construct

from joiner.model.config.cluster import Config
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT
from joiner.workflows.runtime.telemetry import NAMESPACE, Metric


def metric(cluster: str, name: Metric, statistic: str, label: str | None = None, **dimension: str) -> Any:
    return aws_cloudwatch.Metric(
        namespace=NAMESPACE,
        metric_name=name.value,
        dimensions_map={"Cluster": cluster, **dimension},
        statistic=statistic,
        label=label,
        period=Duration.minutes(5),
    )


def _search(cluster: str, name: Metric, dimension: str, statistic: str) -> Any:
    found = f'{{{NAMESPACE},Cluster,{dimension}}} MetricName="{name}" Cluster="{cluster}"'
    return aws_cloudwatch.MathExpression(expression=f"SEARCH('{found}', '{statistic}', 300)", label="")


class Dashboard(Construct):
    def __init__(self, scope: Construct, id: str, config: Config, alarms: list[Any]) -> None:
        super().__init__(scope, id)
        cluster, pools = config.cluster.name, [pool.name for pool in config.pools]
        markets = [SPOT, ON_DEMAND, *([RESERVED] if any(each.reservations for each in config.classes.values()) else [])]

        def whole(statistic: str, *names: Metric) -> list[Any]:
            return [metric(cluster, name, statistic) for name in names]

        def split(name: Metric, dimension: str, values: list[str], statistic: str = "Maximum") -> list[Any]:
            if dimension == "Pool" and config.cluster.live_pools:  # whose names are not known yet
                return [_search(cluster, name, dimension, statistic)]
            return [metric(cluster, name, statistic, value, **{dimension: value}) for value in values]

        def times(name: Metric) -> list[Any]:
            return [metric(cluster, name, statistic, statistic) for statistic in ("p50", "p95")]

        charts = {
            "Pending pods": whole("Maximum", Metric.PENDING_PODS, Metric.UNSCHEDULABLE_PODS),
            "Seconds from pending to launch": times(Metric.TIME_TO_LAUNCH),
            "Seconds from launch to Ready": times(Metric.TIME_TO_READY),
            "Nodes by pool": split(Metric.NODES, "Pool", pools),
            "Nodes by capacity type": split(Metric.NODES, "CapacityType", markets),
            "Use of the tightest limit, %": whole("Maximum", Metric.LIMIT_USE) + split(Metric.LIMIT_USE, "Pool", pools),
            "Dollars an hour by pool": split(Metric.HOURLY_COST, "Pool", pools),
            "Dollars an hour by capacity type": split(Metric.HOURLY_COST, "CapacityType", markets),
            "Disruptions by reason": [_search(cluster, Metric.DISRUPTIONS, "Reason", "Sum")],
            "Nodes that the budgets would still let go": split(Metric.BUDGET_LEFT, "Pool", pools, "Minimum"),
            "Interruptions": whole("Sum", Metric.INTERRUPTIONS) + whole("Maximum", Metric.UNHEALTHY_NODES),
            "Launches": whole("Sum", Metric.NODES_LAUNCHED, Metric.LAUNCH_ERRORS, Metric.NODES_NOT_JOINING),
        }
        graphs = [aws_cloudwatch.GraphWidget(title=title, left=lines, width=8) for title, lines in charts.items()]
        status = aws_cloudwatch.AlarmStatusWidget(title=f"Joiner: {cluster}", alarms=alarms, width=24, height=2)
        aws_cloudwatch.Dashboard(self, "Dashboard", widgets=[[status], graphs])
