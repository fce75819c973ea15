"""Schedules that invoke the consolidate function whenever a disruption budget's window opens or closes."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Any

from aws_cdk import Aws, aws_iam, aws_scheduler
from constructs import Construct
from cronsim import CronSim

from joiner.model import events
from joiner.model.config.cluster import Config
from joiner.model.config.node_pool import DisruptionBudget

_MINUTES_PER_DAY = 24 * 60
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


class Windows(Construct):
    """An EventBridge Scheduler schedule for each cron expression at which a budget's window opens or closes."""

    def __init__(self, scope: Construct, id: str, config: Config, bus: Any) -> None:
        super().__init__(scope, id)
        cron_expressions = expressions(budget for pool in config.pools for budget in pool.budgets)
        if not cron_expressions:
            return
        from_this_account = {"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
        role = aws_iam.Role(
            self, "Role", assumed_by=aws_iam.ServicePrincipal("scheduler.amazonaws.com", conditions=from_this_account)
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
        for index, expression in enumerate(cron_expressions):
            schedule(
                self,
                f"Edge{index}",
                description=f"A disruption budget of the EKS cluster {config.cluster.name} opens or closes",
                schedule_expression=expression,
                schedule_expression_timezone=config.cluster.time_zone,
                flexible_time_window=schedule.FlexibleTimeWindowProperty(mode="OFF"),
                target=target,
            )


def expressions(budgets: Iterable[DisruptionBudget]) -> list[str]:
    """Returns cron expressions, in EventBridge's six-field form, that fire when the budgets' windows open and close.

    The expressions may also fire at other times. That is harmless, because consolidate checks the budgets itself.
    """
    distinct = set()
    for budget in budgets:
        if budget.schedule:
            cron = CronSim(budget.schedule, datetime(2000, 1, 1, tzinfo=UTC))
            distinct |= {_shifted_expression(cron, 0), _shifted_expression(cron, int(budget.duration // 60))}
    return sorted(distinct)


def _shifted_expression(cron: CronSim, minutes: int) -> str:
    """Returns an expression that fires `minutes` after each time at which `cron` fires.

    Only days of the week can be shifted. If `cron` picks days in another way, the expression fires every day.
    """
    # In minutes from the midnight before `cron` fires, so a time can fall on a later day.
    times = {hour * 60 + minute + minutes for hour in cron.hours for minute in cron.minutes}
    plain_weekdays = {day for day in cron.weekdays if isinstance(day, int)}  # not "the second Friday" and the like
    is_weekly = plain_weekdays == cron.weekdays and cron.day_and
    weekdays = {
        (day + time // _MINUTES_PER_DAY) % 7 for day in (plain_weekdays if is_weekly else range(7)) for time in times
    }
    days = "*" if len(weekdays) == 7 else ",".join(_WEEKDAYS[day] for day in sorted(weekdays))
    minute_field = _cron_field({time % 60 for time in times}, 60)
    hour_field = _cron_field({time % _MINUTES_PER_DAY // 60 for time in times}, 24)
    return f"cron({minute_field} {hour_field} ? * {days} *)"


def _cron_field(values: Collection[int], range_size: int) -> str:
    """Returns the values as a cron list, or "*" if they fill the field's range or number more than 30.

    A long list becomes "*" because an expression can have at most 256 characters.
    """
    return "*" if len(values) > min(range_size - 1, 30) else ",".join(map(str, sorted(values)))
