"""The one factory for a Runtime. Nothing else in a Lambda reads the time or the environment, or builds a client."""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import boto3
import msgspec

from joiner.aws.clients import Aws
from joiner.kube.transport import Transport
from joiner.model.clock import Clock
from joiner.workflows.runtime.cache import TtlCache
from joiner.workflows.runtime.cooldowns import Cooldowns
from joiner.workflows.runtime.runtime import Runtime, Settings, eks_transport
from joiner.workflows.runtime.telemetry import Telemetry


class Context(Protocol):
    """The part of Lambda's context object that Joiner uses."""

    @property
    def aws_request_id(self) -> str: ...

    def get_remaining_time_in_millis(self) -> int: ...


class SystemClock:
    """The real time."""

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass(frozen=True)
class WarmState:
    """What a Lambda's container keeps from one invocation to the next."""

    settings: Settings
    aws: Aws
    transport: Transport
    cache: TtlCache
    cooldowns: Cooldowns


RuntimeFactory = Callable[[str, Context], Runtime]

_factory_override: RuntimeFactory | None = None


def runtime_for(function: str, context: Context) -> Runtime:
    """Returns the Runtime for one invocation of the named Lambda."""
    factory = _factory_override or _runtime_from_environment
    return factory(function, context)


@contextlib.contextmanager
def override_factory(factory: RuntimeFactory) -> Iterator[None]:
    """Gives every handler its Runtime from `factory` until the block ends, for running handlers outside Lambda."""
    global _factory_override
    previous = _factory_override
    _factory_override = factory
    try:
        yield
    finally:
        _factory_override = previous


def cold_start(settings: Settings, aws: Aws, clock: Clock) -> WarmState:
    """Returns the state of a new container, with nothing cached."""
    ttl_cache = TtlCache(clock)
    return WarmState(settings, aws, eks_transport(settings, aws, ttl_cache), ttl_cache, Cooldowns(clock))


def _runtime_from_environment(function: str, context: Context) -> Runtime:
    warm = _warm_state()
    clock = SystemClock()
    return Runtime(
        settings=warm.settings,
        clock=clock,
        aws=warm.aws,
        transport=warm.transport,
        cache=warm.cache,
        cooldowns=warm.cooldowns,
        telemetry=Telemetry(warm.settings.cluster, function, context.aws_request_id, sys.stdout),
        ends_at=clock.now() + context.get_remaining_time_in_millis() / 1000,
    )


@cache
def _warm_state() -> WarmState:
    # At the default threshold, each page of pods would make the garbage collector walk all the pods read before it.
    gc.set_threshold(100_000)
    settings = msgspec.convert(dict(os.environ), Settings, strict=False)
    return cold_start(settings, Aws(boto3.Session()), SystemClock())
