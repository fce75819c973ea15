"""When one invocation of provision makes another pass, in place of leaving the work to the next event or tick."""

from typing import NamedTuple

from joiner.model import events
from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim.top_ups import SCHEDULER_BACKOFF_SECONDS
from joiner.workflows.nodeclaim import throttle
from joiner.workflows.nodeclaim.batcher import Batcher
from joiner.workflows.runtime.runtime import Runtime

_LONGEST_THROTTLE_WAIT_SECONDS = 10  # a longer wait is left to the tick
_SCHEDULER_POLL_SECONDS = 1
_RESERVE_SECONDS = 60  # the time that the invocation must have left for the pass after such a wait


class PassResult(NamedTuple):
    """The last plan of a provision pass, and the snapshot that the plan was made from."""

    snapshot: Snapshot
    plan: Plan
    awaits_scheduler: bool = False  # whether some of the plan's launches wait for kube-scheduler to finish binding


class Waits:
    """Tracks what one invocation is waiting for.

    Any pass may wait for a batch of pods to be complete. Beyond that, passes come in rounds. A round waits first for
    EC2's throttle and then for kube-scheduler. If a round has set when a join barrier or a hold ends, another round
    follows at that time.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.batcher = Batcher(runtime)
        self.final_result: PassResult | None = None  # from the latest round whose last pass had the lease
        self._follows_batch_wait = False
        self._scheduler_deadline: float | None = None  # None while the round may still wait for the throttle
        self._due_at: set[float] = set()

    def come_back_at(self, *times: float | None) -> None:
        """Records that new nodes need a pass at these times, when their join barrier or their hold ends."""
        self._due_at.update(filter(None, times))

    def wait_for_batch(self) -> bool:
        """Waits for more pods if the last pass delayed its launch. Returns whether the next pass is due at once.

        It never waits twice in a row.
        """
        self._follows_batch_wait = not self._follows_batch_wait and self.batcher.wait()
        return self._follows_batch_wait

    def until_next_pass(self, result: PassResult | None) -> float | None:
        """Returns the seconds to sleep before the next pass, or None if the invocation needs no further pass.

        `result` is None if the last pass did not get the lease, or lost it.
        """
        clock = self._runtime.clock
        if self._scheduler_deadline is None:
            if seconds := self._throttle_wait(result):
                return seconds
            self._scheduler_deadline = clock.now() + SCHEDULER_BACKOFF_SECONDS
        if result and result.awaits_scheduler:
            if clock.now() < self._scheduler_deadline:
                return _SCHEDULER_POLL_SECONDS
            # Further nodes keep becoming ready, so a new invocation takes over.
            self._runtime.publish({events.PROVISION_REQUESTED: {}})

        # The round is over.
        self._scheduler_deadline = None
        self.final_result = result or self.final_result
        return self._wait_for_new_nodes()

    def _throttle_wait(self, result: PassResult | None) -> float:
        """Returns the seconds until EC2's throttle ends. Returns 0 if no launch is waiting, or the wait is long."""
        has_launches = result and (result.plan.launch or result.snapshot.state.launches)
        if not has_launches:
            return 0
        seconds = throttle.seconds_left(self._runtime)
        return seconds if seconds <= _LONGEST_THROTTLE_WAIT_SECONDS else 0

    def _wait_for_new_nodes(self) -> float | None:
        """Returns the seconds until the next pass that new nodes need. One pass serves every time that has come."""
        due_at = min(self._due_at, default=None)
        if due_at is None or due_at > self._runtime.ends_at - _RESERVE_SECONDS:
            return None
        pass_at = max(due_at, now := self._runtime.clock.now())
        self._due_at = {later for later in self._due_at if later > pass_at}
        return pass_at - now
