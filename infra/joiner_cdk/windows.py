"""Schedules that wake consolidate as each budget window opens and closes."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Any

from aws_cdk import Aws, aws_iam, aws_scheduler
from constructs import Construct
from cronsim import CronSim

from joiner.model import events
from joiner.model.config.cluster import Config
from joiner.model.config.node_pool import Budget

_DAY = 24 * 60
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


class Windows(Construct):
    def __init__(self, scope: Construct, id: str, config: Config, bus: Any) -> None:
        super().__init__(scope, id)
        if not (wanted := expressions(budget for pool in config.pools for budget in pool.budgets)):
            return
        own = {"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
        role = aws_iam.Role(
            self, "Role", assumed_by=aws_iam.ServicePrincipal("scheduler.amazonaws.com", conditions=own)
        )
        bus.grant_put_events_to(role)
        schedule = aws_scheduler.CfnSchedule
        target = schedule.TargetProperty(
            arn=bus.event_bus_arn,
            role_arn=role.role_arn,
            input="{}",
            event_bridge_parameters=schedule.EventBridgeParametersProperty(
                source=events.SOURCE, detail_type=events.BUDGET_WINDOW
            ),
        )
        for index, expression in enumerate(wanted):
            schedule(
                self,
                f"Edge{index}",
                description=f"A disruption budget of the EKS cluster {config.cluster.name} opens or closes",
                schedule_expression=expression,
                schedule_expression_timezone=config.cluster.time_zone,
                flexible_time_window=schedule.FlexibleTimeWindowProperty(mode="OFF"),
                target=target,
            )


def expressions(budgets: Iterable[Budget]) -> list[str]:
    """In EventBridge's six fields. They may fire more often than a window changes, as a wake-up decides nothing."""
    found = set()
    for budget in budgets:
        if budget.schedule:
            cron = CronSim(budget.schedule, datetime(2000, 1, 1, tzinfo=UTC))
            found |= {_shifted(cron, 0), _shifted(cron, int(budget.duration // 60))}
    return sorted(found)


def _shifted(cron: CronSim, minutes: int) -> str:
    """Only the days of the week can be shifted. A window on other dates is woken for every day."""
    times = {hour * 60 + minute + minutes for hour in cron.hours for minute in cron.minutes}
    plain = {day for day in cron.weekdays if isinstance(day, int)}
    is_weekly = plain == cron.weekdays and cron.day_and
    weekdays = {(day + time // _DAY) % 7 for day in (plain if is_weekly else range(7)) for time in times}
    days = "*" if len(weekdays) == 7 else ",".join(_WEEKDAYS[day] for day in sorted(weekdays))
    return f"cron({_field({t % 60 for t in times}, 60)} {_field({t % _DAY // 60 for t in times}, 24)} ? * {days} *)"


def _field(values: Collection[int], whole: int) -> str:
    """An expression holds 256 characters, so a long list becomes a star."""
    return "*" if len(values) > min(whole - 1, 30) else ",".join(map(str, sorted(values)))
