"""Keeping the catalogue of instance types and prices in S3, so that a launch never waits for the Pricing API."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from joiner.aws import instance_types, prices
from joiner.aws.clients import AwsError
from joiner.model.ec2.catalog import Catalog
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

# How often each part of the catalogue is fetched. A part is named for its field of Catalog.
_MAX_AGE_SECONDS = {"types": 12 * 3600, "on_demand": 12 * 3600, "spot": 3600}
_RETRY_SECONDS = 300  # for a part that could not be fetched
_CACHE_KEY = "catalog"
_CACHE_SECONDS = 60
_UNPRICED_CACHE_SECONDS = 3600


def current(runtime: Runtime) -> Catalog:
    """Returns the stored catalogue. Before the first refresh, fetches the instance types alone, without prices."""
    catalog = _read_stored(runtime)
    if catalog is None:
        runtime.cache.forget(_CACHE_KEY)  # so that the next pass looks in the bucket again
        catalog = runtime.cache.get(
            "bare catalog", _UNPRICED_CACHE_SECONDS, lambda: Catalog(instance_types.fetch(runtime.aws))
        )
    runtime.telemetry.gauge(Metric.FORMULA_PRICES, int(catalog.has_formula_prices))
    return catalog


def refresh(runtime: Runtime) -> None:
    """Fetches and stores each part that is due. A part that fails, or comes back empty, keeps its last value."""
    now = runtime.clock.now()
    fetchers: dict[str, Callable[[], dict[str, Any]]] = {
        "types": lambda: instance_types.fetch(runtime.aws),
        "on_demand": lambda: prices.on_demand(runtime.aws),
        "spot": lambda: prices.spot(runtime.aws, now),
    }
    stored = _read_stored(runtime) or Catalog({})
    catalog = stored
    for part, fetch in fetchers.items():
        is_due = now >= catalog.fetched_at.get(part, 0) + _MAX_AGE_SECONDS[part]
        if is_due and (content := _fetch_part(runtime, part, fetch)):
            catalog = replace(catalog, fetched_at=catalog.fetched_at | {part: now}, **{part: content})
    if catalog is not stored and catalog.types:
        bucket.write_catalog(runtime.aws, runtime.settings.bucket, catalog)
        runtime.cache.forget(_CACHE_KEY)
        runtime.telemetry.info("Catalogue refreshed", types=len(catalog.types), priced=len(catalog.on_demand))


def _fetch_part(runtime: Runtime, part: str, fetch: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
    """Returns a part's new content, or None if the fetch fails or has failed in the last few minutes."""
    cooldown_key = ("failed", part)
    if runtime.cooldowns.is_active(cooldown_key):
        return None
    try:
        if content := fetch():
            return content
        failure = "the answer was empty"
    except AwsError as error:
        failure = str(error)
    runtime.cooldowns.start(cooldown_key, _RETRY_SECONDS)
    runtime.telemetry.warning("Catalogue refresh failed", part=part, error=failure)
    runtime.telemetry.count(Metric.CATALOG_REFRESH_FAILURES)
    return None


def _read_stored(runtime: Runtime) -> Catalog | None:
    return runtime.cache.get_or_last(
        _CACHE_KEY, _CACHE_SECONDS, lambda: bucket.read_catalog(runtime.aws, runtime.settings.bucket)
    )
