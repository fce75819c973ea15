"""The cluster's event bus and archive, and the rules and log subscription that invoke the functions."""

from typing import Any

from aws_cdk import Duration, Stack, aws_events, aws_events_targets, aws_logs, aws_logs_destinations
from constructs import Construct

from joiner.model.config.cluster import Cluster
from joiner_functions import routes

_ARCHIVE_DAYS = 30


class Bus(Construct):
    """The cluster's event bus, with an archive of all its events for replay."""

    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        self.bus = aws_events.EventBus(self, "Bus")
        all_events = aws_events.EventPattern(account=[Stack.of(self).account])
        self.archive = self.bus.archive("Archive", event_pattern=all_events, retention=Duration.days(_ARCHIVE_DAYS))


class Routing(Construct):
    """The rules that forward AWS's events to the cluster's bus, deliver that bus's events, and tick every minute.

    With the audit trigger, the audit function is also subscribed to the control plane's logs.
    """

    def __init__(
        self, scope: Construct, id: str, cluster: Cluster, bus: Any, functions: dict[str, Any], dead_letters: Any
    ) -> None:
        super().__init__(scope, id)
        self.rules: dict[str, Any] = {}
        for name, pattern in routes.FORWARDED.items():
            self._add_rule(name, None, pattern, aws_events_targets.EventBus(bus, dead_letter_queue=dead_letters))
        for name, (pattern, function) in routes.RULES.items():
            self._add_rule(
                name,
                bus,
                pattern,
                aws_events_targets.LambdaFunction(functions[function], dead_letter_queue=dead_letters),
            )
        # Ticks go straight from the default bus to the functions, so that no tick reaches the archive.
        tick_targets = [
            aws_events_targets.LambdaFunction(functions[name]) for name in routes.functions_on_tick(cluster)
        ]
        every_minute = aws_events.Schedule.rate(Duration.minutes(1))
        self.tick = aws_events.Rule(self, "Tick", schedule=every_minute, targets=tick_targets)
        if cluster.deployment.network:
            self._keep_active([functions[name] for name in routes.functions_that_may_idle(cluster.triggers)])
        if "audit" in cluster.triggers:
            aws_logs.SubscriptionFilter(
                self,
                "Audit",
                log_group=aws_logs.LogGroup.from_log_group_name(
                    self, "ControlPlaneLogs", f"/aws/eks/{cluster.name}/cluster"
                ),
                destination=aws_logs_destinations.LambdaDestination(functions["audit"]),
                filter_pattern=aws_logs.FilterPattern.literal(routes.AUDIT_FILTER),
            )

    def _keep_active(self, functions: list[Any]) -> None:
        """Invokes the functions daily, so that Lambda never deactivates them for being idle in a VPC."""
        payload = aws_events.RuleTargetInput.from_object(routes.KEEP_ACTIVE)
        targets = [aws_events_targets.LambdaFunction(function, event=payload) for function in functions]
        aws_events.Rule(self, "KeepActive", schedule=aws_events.Schedule.rate(Duration.days(1)), targets=targets)

    def _add_rule(self, name: str, bus: Any, pattern: routes.Pattern, target: Any) -> None:
        """Creates a rule on `bus`, or on the account's default bus if `bus` is None."""
        # CDK's EventPattern has no replay-name field, so the real pattern is set on the resource underneath.
        rule = self.rules[name] = aws_events.Rule(
            self, name, event_bus=bus, event_pattern=aws_events.EventPattern(source=["-"]), targets=[target]
        )
        rule.node.default_child.event_pattern = pattern
