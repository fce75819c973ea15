"""Keeping the catalogue in S3, so that a launch never waits for the Pricing API."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from joiner.aws import instance_types, prices
from joiner.aws.clients import AwsError
from joiner.model.ec2.catalog import Catalog
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_MAX_AGE_SECONDS = {"types": 12 * 3600, "on_demand": 12 * 3600, "spot": 3600}
_RETRY_SECONDS = 300
_MEMO_SECONDS = 60
_MEMO_KEY = "catalog"


def current(runtime: Runtime) -> Catalog:
    """The stored catalogue. Before the first refresh there is none, and the types alone are fetched."""
    catalog = _stored(runtime)
    if catalog is None:
        runtime.cache.forget(_MEMO_KEY)
        catalog = runtime.cache.get("bare catalog", 3600, lambda: Catalog(instance_types.fetch(runtime.aws)))
    runtime.telemetry.gauge(Metric.FORMULA_PRICES, int(catalog.illustrative))
    return catalog


def refresh(runtime: Runtime) -> None:
    """Fetches each part that is due. One that fails, or comes back empty, keeps its last value."""
    aws, now = runtime.aws, runtime.clock.now()
    sources: dict[str, Callable[[], dict[str, Any]]] = {
        "types": lambda: instance_types.fetch(aws),
        "on_demand": lambda: prices.on_demand(aws),
        "spot": lambda: prices.spot(aws, now),
    }
    stored = catalog = _stored(runtime) or Catalog({})
    for part, fetch in sources.items():
        if now < catalog.fetched_at.get(part, 0) + _MAX_AGE_SECONDS[part] or ("failed", part) in runtime.cache:
            continue
        try:
            fresh, failure = fetch(), "the answer was empty"
        except AwsError as error:
            fresh, failure = {}, str(error)
        if fresh:
            catalog = replace(catalog, fetched_at=catalog.fetched_at | {part: now}, **{part: fresh})
        else:
            runtime.cache.get(("failed", part), _RETRY_SECONDS, bool)
            runtime.telemetry.warning("Catalogue refresh failed", part=part, error=failure)
            runtime.telemetry.count(Metric.CATALOG_REFRESH_FAILURES)
    if catalog is not stored and catalog.types:
        bucket.write_catalog(aws, runtime.settings.bucket, catalog)
        runtime.cache.forget(_MEMO_KEY)
        runtime.telemetry.info("Catalogue refreshed", types=len(catalog.types), priced=len(catalog.on_demand))


def _stored(runtime: Runtime) -> Catalog | None:
    return runtime.cache.get_or_last(
        _MEMO_KEY, _MEMO_SECONDS, lambda: bucket.read_catalog(runtime.aws, runtime.settings.bucket)
    )
