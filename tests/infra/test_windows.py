import itertools
from datetime import UTC, datetime, timedelta

import pytest
from cronsim import CronSim

from joiner.model.config.node_pool import DisruptionBudget
from joiner_cdk.windows import expressions


@pytest.mark.parametrize(
    "schedule", ["0 14 * * *", "45 22 * * mon-fri", "*/20 9-17 * * 0,7", "0 0 1 * *", "5 3 L * 2", "0 9 * * 5#2"]
)
@pytest.mark.parametrize("minutes", [15, 8 * 60, 50 * 60 + 30])
def test_some_schedule_fires_at_every_opening_and_every_closing(schedule, minutes):
    fields = [each[5:-1].split() for each in expressions([DisruptionBudget("0", (), schedule, minutes * 60)])]
    crons = [f"{minute} {hour} * * {days}" for minute, hour, _, _, days, _ in fields]

    for opening in itertools.islice(CronSim(schedule, datetime(2027, 1, 1, tzinfo=UTC)), 40):
        for edge in (opening, opening + timedelta(minutes=minutes)):
            assert edge in [next(CronSim(cron, edge - timedelta(seconds=1))) for cron in crons]
