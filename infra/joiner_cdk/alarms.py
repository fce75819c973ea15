"""CloudWatch alarms for what Joiner cannot put right by itself."""

from aws_cdk import Duration, aws_cloudwatch
from constructs import Construct

from joiner.workflows.telemetry import NAMESPACE, Metric

_ALARMS = {
    Metric.EXPIRY_OVERDUE: "A node is more than a day past its expiry. `joiner explain NODE` says what holds it.",
    Metric.OVERDUE: "A drain or a launch is past its deadline. The logs say which.",
    Metric.REPAIRS_HALTED: "So many nodes are unhealthy that none is being replaced. Look for a common cause.",
    Metric.NODES_NOT_JOINING: "Instances did not join the cluster in time. Check the image, user data and node role.",
}


class Alarms(Construct):
    def __init__(self, scope: Construct, id: str, cluster: str) -> None:
        super().__init__(scope, id)
        for name, meaning in _ALARMS.items():
            metric = aws_cloudwatch.Metric(
                namespace=NAMESPACE,
                metric_name=name.value,
                dimensions_map={"Cluster": cluster},
                statistic="Maximum",
                period=Duration.minutes(5),
            )
            metric.create_alarm(
                self,
                name.value,
                alarm_description=f"Joiner, for the EKS cluster {cluster}: {meaning}",
                threshold=1,
                evaluation_periods=1,
                treat_missing_data=aws_cloudwatch.TreatMissingData.NOT_BREACHING,
            )
