"""Running a sandbox in real time: events are delivered at once, each on its own thread, as Lambda would."""

import contextlib
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType

from joiner.aws.clients import Json
from joiner_functions import routes
from joiner_sandbox.kubelet import volumes
from joiner_sandbox.sandbox import Sandbox

SPOT_ANNOTATION = "sandbox.joiner.dev/spot-warning"
TICK_SECONDS = 10  # on AWS it is a minute
BOOT_SECONDS = 2

_STEP_SECONDS = 0.05
_SPOT_NOTICE_SECONDS = 120


class Live:
    """Each step boots nodes and delivers events. Each look serves new volumes and the spot annotation."""

    def __init__(
        self,
        sandbox: Sandbox,
        on_failure: Callable[[str, Exception], None],
        tick_seconds: float = TICK_SECONDS,
        step_seconds: float = _STEP_SECONDS,
        look_seconds: float = 1,
    ) -> None:
        self.finished = Counter[str]()  # the invocations that have returned, by function
        self._step_seconds, self._look_seconds = step_seconds, look_seconds
        self._sandbox, self._on_failure, self._tick_seconds = sandbox, on_failure, tick_seconds
        sandbox.kubelets.boot_seconds = lambda _: BOOT_SECONDS
        self._ticked: dict[str, threading.Thread] = {}
        self._next_tick = self._next_look = 0.0
        self._reclaim_at: dict[str, float] = {}

    def run_until(self, done: Callable[[], object], seconds: float = float("inf")) -> bool:
        """Returns whether `done` came true in time."""
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() > deadline:
                return False
            self._step()
            time.sleep(self._step_seconds)
        return True

    def warn_spot(self, instance_id: str) -> None:
        if instance_id not in self._reclaim_at:
            self._reclaim_at[instance_id] = self._sandbox.clock.now() + _SPOT_NOTICE_SECONDS
            self._sandbox.warn_spot(instance_id)

    def _step(self) -> None:
        sandbox, now = self._sandbox, self._sandbox.clock.now()
        sandbox.plane.check()
        sandbox.kubelets.boot()
        for function, payload in sandbox.due():
            self._invoke(function, payload)
        is_tick = now >= self._next_tick
        if is_tick:
            self._next_tick = now + self._tick_seconds
        for function in routes.functions_on_tick(sandbox.config.cluster):
            # Ticks come faster here than on AWS, so a function that is still running is spared the next.
            if (is_tick or function == "watch") and not (
                function in self._ticked and self._ticked[function].is_alive()
            ):
                self._ticked[function] = self._invoke(function, sandbox.bus.tick())
        if now >= self._next_look:
            self._next_look = now + self._look_seconds
            self._reclaim(now)
            volumes.provision(sandbox.kube)

    def _reclaim(self, now: float) -> None:
        machines = self._sandbox.account.fleets.machines
        for node in self._sandbox.kube.nodes():
            instance_id = node["spec"].get("providerID", "").rpartition("/")[2]
            if SPOT_ANNOTATION in node["metadata"].get("annotations", {}) and instance_id in machines:
                self.warn_spot(instance_id)
        for instance_id, moment in self._reclaim_at.items():
            if now >= moment and machines[instance_id].ended_at is None:
                self._sandbox.account.end_instance(instance_id)

    def _invoke(self, function: str, payload: Json) -> threading.Thread:
        def run() -> None:
            try:
                self._sandbox.lambdas.invoke(function, payload)
                self.finished[function] += 1
            except Exception as error:
                self._on_failure(function, error)
                time.sleep(1)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Makes a hang-up or SIGTERM act as Ctrl-C does, and lets no second signal cut the clean-up short."""
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(_: int, __: FrameType | None) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {each: signal.signal(each, interrupt) for each in signals}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
