"""The one factory for a Runtime. Nothing else reads the time or the environment, or builds a client."""

import gc
import os
import sys
import time
from functools import cache
from typing import Protocol

import boto3
import msgspec

from joiner.aws.clients import Aws
from joiner.kube.transport import Transport
from joiner.workflows.runtime.cache import TtlCache
from joiner.workflows.runtime.runtime import Runtime, Settings, eks_transport
from joiner.workflows.runtime.telemetry import Telemetry


class Context(Protocol):
    @property
    def aws_request_id(self) -> str: ...

    def get_remaining_time_in_millis(self) -> int: ...


class SystemClock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def runtime_for(function: str, context: Context) -> Runtime:
    settings, aws, transport, cache = _warm()
    clock = SystemClock()
    telemetry = Telemetry(settings.cluster, function, context.aws_request_id, sys.stdout)
    ends_at = clock.now() + context.get_remaining_time_in_millis() / 1000
    return Runtime(settings, clock, aws, transport, cache, telemetry, ends_at)


@cache
def _warm() -> tuple[Settings, Aws, Transport, TtlCache]:
    gc.set_threshold(100_000)  # by default, each list of pods would set off many walks over all that were read before
    settings = msgspec.convert(dict(os.environ), Settings, strict=False)
    aws, cache = Aws(boto3.Session()), TtlCache(SystemClock())
    return settings, aws, eks_transport(settings, aws, cache), cache
