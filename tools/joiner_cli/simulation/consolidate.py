"""What stands in for `workflows/consolidate.py`: a quick plan, then the search, then a plan that confirms its find."""

import itertools
from collections.abc import Callable, Collection

from joiner.model.plan import BlockCode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import deletion_costs, planner
from joiner.planning.disruption import consolidate_after
from joiner.planning.disruption.methods.consolidation_search import ROTATION_SECONDS
from joiner.workflows.disruption import commands, consolidation_search
from joiner.workflows.housekeeping.deletion_costs import MOST_PER_PASS
from joiner.workflows.housekeeping.resync import expired_records
from joiner_cli.simulation.account import Account
from joiner_cli.simulation.clock import WAKE_SECONDS, Turn, VirtualClock
from joiner_cli.simulation.cluster import Cluster
from joiner_cli.simulation.drain import Drains


class Consolidate:
    """The consolidate Lambda. Its passes take no time."""

    def __init__(self, cluster: Cluster, account: Account, drains: Drains, clock: VirtualClock) -> None:
        self._cluster = cluster
        self._account = account
        self._drains = drains
        self._clock = clock
        self._command_ids = map(str, itertools.count(1))
        self._fruitless_key: int | None = None  # the cache key of the last search, if that found nothing
        self._fruitless_at = 0.0
        self._searched_codes: dict[str, BlockCode] = {}
        self.keep_codes: dict[str, BlockCode] = {}  # by node name: why the last pass kept the node
        self.on_launch_needed: Callable[[], None] = lambda: None

    def wake(self, seconds: float = WAKE_SECONDS) -> None:
        self._clock.after(seconds, self._run, Turn.CONSOLIDATE)

    def _run(self) -> None:
        self._keep_house()
        snapshot, quick_plan = self._one_pass(shortlist=())
        self.keep_codes = _keep_codes(quick_plan)
        if consolidation_search.is_worthwhile(quick_plan):
            self._search(consolidation_search.cache_key(snapshot, quick_plan))
            self.keep_codes = self._searched_codes
        for pod, cost in deletion_costs.changes(snapshot)[:MOST_PER_PASS]:
            self._cluster.set_deletion_cost(pod.uid, cost)
        self._drains.advance()

    def _keep_house(self) -> None:
        snapshot = self._account.observe()
        staying = (claim for claim in snapshot.state.claims if claim.instance_id not in snapshot.leaving)
        sampled = [consolidate_after.sampled(snapshot, claim) for claim in staying]
        self._account.table.write(sampled, delete=expired_records(snapshot))

    def _search(self, key: int) -> None:
        now = self._clock.now()
        if key == self._fruitless_key and now < self._fruitless_at + ROTATION_SECONDS:
            return
        plan = planner.plan(self._account.observe(for_removals=True))
        removals = plan.remove
        self._searched_codes = _keep_codes(plan)
        self._fruitless_key, self._fruitless_at = (None if removals else key), now
        if removals:
            self._one_pass(shortlist={removal.node for removal in removals})

    def _one_pass(self, shortlist: Collection[str]) -> tuple[Snapshot, Plan]:
        while True:
            snapshot = self._account.observe(for_removals=True)
            plan = planner.plan(snapshot, shortlist=shortlist)
            if not self._drains.revalidate(snapshot, plan):
                break
        for command in plan.commands:
            replacements = self._account.with_ids(command.plan.launch)
            for _, records in commands.records_of(
                snapshot, command, next(self._command_ids), replacements, snapshot.now
            ):
                self._account.table.write(records)
            self._account.launch(snapshot, replacements)
        if any(pod.node for node in plan.launch for pod in node.pods):
            self.on_launch_needed()
        return snapshot, plan


def _keep_codes(plan: Plan) -> dict[str, BlockCode]:
    return {blocked.node: blocked.code for blocked in plan.blocked}
