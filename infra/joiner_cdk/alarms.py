"""CloudWatch alarms for the problems that Joiner cannot fix by itself."""

from typing import Any

from aws_cdk import Duration, aws_cloudwatch, aws_cloudwatch_actions, aws_sns
from constructs import Construct

from joiner.model.config.cluster import Cluster
from joiner.workflows.runtime.telemetry import HEARTBEATS, Metric
from joiner_cdk.dashboard import metric

# Metrics that raise an alarm as soon as they reach 1, with each alarm's description.
_PROBLEM_METRICS = {
    Metric.EXPIRY_OVERDUE: "A node is more than a day past its expiry. `joiner explain NODE` says what holds it.",
    Metric.OVERDUE: "A drain or a launch is past its deadline. `joiner status` shows which.",
    Metric.REPAIRS_HALTED: "So many nodes are unhealthy that none is being replaced. Look for a common cause.",
    Metric.NODES_NOT_JOINING: "Instances did not join the cluster in time. Run `joiner doctor`.",
    Metric.FAILED_LAUNCHES: "A node was launched and served no pod. `joiner explain POD` says why.",
}
_MAX_PENDING_SECONDS = 900
_FAILED_PUSHES = 4  # of the five in a period


class Alarms(Construct):
    """The cluster's alarms, listed in `all`. They notify the Cluster document's alarm topic, if it names a topic."""

    def __init__(self, scope: Construct, id: str, cluster: Cluster, dead_letters: Any) -> None:
        super().__init__(scope, id)
        self._cluster = cluster
        self.all: list[Any] = []
        topic_arn = cluster.deployment.alarm_topic
        self._action = (
            aws_cloudwatch_actions.SnsAction(aws_sns.Topic.from_topic_arn(self, "Topic", topic_arn))
            if topic_arn
            else None
        )
        for name, meaning in _PROBLEM_METRICS.items():
            self._add_alarm(name.value, metric(cluster.name, name, "Maximum"), meaning)
        if not cluster.shadow:  # in shadow mode, pending pods are not Joiner's to fix
            longest_wait = metric(cluster.name, Metric.LONGEST_WAIT, "Maximum")
            self._add_alarm(
                "StuckPods",
                longest_wait,
                "A pod has been pending for 15 minutes. Run `joiner explain POD`.",
                _MAX_PENDING_SECONDS,
            )
        if cluster.deployment.otlp:
            failures = metric(cluster.name, Metric.EXPORT_FAILURES, "Sum")
            meaning = "The OTLP receiver is not taking the metrics. Read the export function's log."
            self._add_alarm(Metric.EXPORT_FAILURES.value, failures, meaning, _FAILED_PUSHES)

        queue_length = dead_letters.metric_approximate_number_of_messages_visible(period=Duration.minutes(5))
        self._add_alarm("DeadLetters", queue_length, "An event was not handled. Read the logs, then purge the queue.")
        for function, name in HEARTBEATS.items():
            self._add_alarm(
                f"{function.capitalize()}Silent",
                metric(cluster.name, name, "SampleCount"),
                f"The {function} function has finished no pass for ten minutes. Run `joiner doctor`.",
                evaluation_periods=2,
                comparison_operator=aws_cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD,
                treat_missing_data=aws_cloudwatch.TreatMissingData.BREACHING,
            )

    def _add_alarm(self, name: str, alarm_metric: Any, meaning: str, threshold: int = 1, **options: object) -> None:
        """Creates an alarm that fires when the metric reaches `threshold`, unless `options` say otherwise."""
        defaults = {"evaluation_periods": 1, "treat_missing_data": aws_cloudwatch.TreatMissingData.NOT_BREACHING}
        description = f"Joiner, for the EKS cluster {self._cluster.name}: {meaning}"
        alarm = alarm_metric.create_alarm(
            self, name, alarm_description=description, threshold=threshold, **defaults | options
        )
        if self._action:
            alarm.add_alarm_action(self._action)
            alarm.add_ok_action(self._action)
        self.all.append(alarm)
