"""CloudWatch alarms for what Joiner cannot put right by itself."""

from typing import Any

from aws_cdk import Duration, aws_cloudwatch, aws_cloudwatch_actions, aws_sns
from constructs import Construct

from joiner.model.config.cluster import Cluster
from joiner.workflows.runtime.telemetry import Metric
from joiner_cdk.dashboard import metric

_ON_ANY = {
    Metric.EXPIRY_OVERDUE: "A node is more than a day past its expiry. `joiner explain NODE` says what holds it.",
    Metric.OVERDUE: "A drain or a launch is past its deadline. `joiner status` shows which.",
    Metric.REPAIRS_HALTED: "So many nodes are unhealthy that none is being replaced. Look for a common cause.",
    Metric.NODES_NOT_JOINING: "Instances did not join the cluster in time. Run `joiner doctor`.",
}
_STUCK_SECONDS = 900
_HEARTBEATS = {"provision": Metric.PENDING_PODS, "consolidate": Metric.NODES}


class Alarms(Construct):
    def __init__(self, scope: Construct, id: str, cluster: Cluster, dead_letters: Any) -> None:
        super().__init__(scope, id)
        self._cluster, self.all = cluster, list[Any]()
        arn = cluster.deployment.alarm_topic
        self._action = (
            aws_cloudwatch_actions.SnsAction(aws_sns.Topic.from_topic_arn(self, "Topic", arn)) if arn else None
        )
        for name, meaning in _ON_ANY.items():
            self._add(name.value, metric(cluster.name, name, "Maximum"), meaning)
        if not cluster.shadow:
            waited = metric(cluster.name, Metric.LONGEST_WAIT, "Maximum")
            self._add(
                "StuckPods", waited, "A pod has been pending for 15 minutes. Run `joiner explain POD`.", _STUCK_SECONDS
            )
        waiting = dead_letters.metric_approximate_number_of_messages_visible(period=Duration.minutes(5))
        self._add("DeadLetters", waiting, "An event was not handled. Read the logs, then purge the queue.")
        for function, name in _HEARTBEATS.items():
            self._add(
                f"{function.capitalize()}Silent",
                metric(cluster.name, name, "SampleCount"),
                f"The {function} function has finished no pass for ten minutes. Run `joiner doctor`.",
                evaluation_periods=2,
                comparison_operator=aws_cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD,
                treat_missing_data=aws_cloudwatch.TreatMissingData.BREACHING,
            )

    def _add(self, name: str, watched: Any, meaning: str, threshold: int = 1, **options: object) -> None:
        usual = {"evaluation_periods": 1, "treat_missing_data": aws_cloudwatch.TreatMissingData.NOT_BREACHING}
        description = f"Joiner, for the EKS cluster {self._cluster.name}: {meaning}"
        alarm = watched.create_alarm(self, name, alarm_description=description, threshold=threshold, **usual | options)
        if self._action:
            alarm.add_alarm_action(self._action)
            alarm.add_ok_action(self._action)
        self.all.append(alarm)
