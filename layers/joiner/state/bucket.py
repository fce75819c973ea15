"""What is too large for a table item, in S3: the configuration, live pools, the catalogue, decisions and reports.

All but the configuration is gzipped JSON, and reads as missing if this version cannot decode it.
"""

import gzip
import re
import uuid
import zlib
from typing import TypeVar

import msgspec

from joiner.aws.clients import Aws, AwsError, translated_errors
from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Config
from joiner.model.config.live_pools import LivePools
from joiner.model.decisions import Decision, ReplayReport
from joiner.model.ec2.catalog import Catalog
from joiner.model.explanations import Explanations, PodExplanations
from joiner.model.series import ExportState, Gauges

FORMAT = 1
_CATALOG_KEY = "catalog.json.gz"
_EXPLANATIONS_KEY = "verdicts.json.gz"
_POD_EXPLANATIONS_KEY = "pod-verdicts.json.gz"
_LIVE_POOLS_KEY = "live-pools.json.gz"
GAUGES_KEY = "gauges.json.gz"
EXPORT_STATE_KEY = "export.json.gz"
SNAPSHOTS = "snapshots/"  # the prefix of saved decisions
REPLAYS = "replays/"  # the prefix of the reports that `joiner replay` reads
SNAPSHOT_KEY = re.compile(SNAPSHOTS + r"[\w:-]{1,64}\.json\.gz")
_GZIP_LEVEL = 3

Content = TypeVar(
    "Content", Catalog, Explanations, PodExplanations, Decision, ReplayReport, LivePools, Gauges, ExportState
)


class ConfigError(Exception):
    """The configuration cannot be read. That is never taken to mean that there are no pools."""


def encode_config(config: Config) -> bytes:
    """Returns the configuration as JSON. Equal configurations give equal bytes, as their hash is the S3 key."""
    return msgspec.json.encode(config, order="deterministic")


def read_config(aws: Aws, bucket: str, key: str) -> Config:
    """Returns the deployed configuration, or raises ConfigError."""
    try:
        config = msgspec.json.decode(_read(aws, bucket, key), type=Config)
    except (AwsError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read the configuration s3://{bucket}/{key}: {error}") from error
    if config.format != FORMAT:
        raise ConfigError(
            f"the configuration has format {config.format}, and this version reads {FORMAT}; deploy again"
        )
    return config


def read_live_pools(aws: Aws, bucket: str) -> LivePools:
    """Returns the last good versions of the cluster's NodePools and EC2NodeClasses. Empty if none were saved."""
    return _read_if_any(aws, bucket, _LIVE_POOLS_KEY, LivePools) or LivePools()


def write_live_pools(aws: Aws, bucket: str, live: LivePools) -> None:
    _write(aws, bucket, _LIVE_POOLS_KEY, live)


def read_catalog(aws: Aws, bucket: str) -> Catalog | None:
    return _read_if_any(aws, bucket, _CATALOG_KEY, Catalog)


def write_catalog(aws: Aws, bucket: str, catalog: Catalog) -> None:
    _write(aws, bucket, _CATALOG_KEY, catalog)


def read_explanations(aws: Aws, bucket: str) -> Explanations | None:
    return _read_if_any(aws, bucket, _EXPLANATIONS_KEY, Explanations)


def write_explanations(aws: Aws, bucket: str, explanations: Explanations) -> None:
    _write(aws, bucket, _EXPLANATIONS_KEY, explanations)


def read_pod_explanations(aws: Aws, bucket: str) -> PodExplanations | None:
    return _read_if_any(aws, bucket, _POD_EXPLANATIONS_KEY, PodExplanations)


def write_pod_explanations(aws: Aws, bucket: str, explanations: PodExplanations) -> None:
    _write(aws, bucket, _POD_EXPLANATIONS_KEY, explanations)


def read_gauges(aws: Aws, bucket: str) -> Gauges | None:
    return _read_if_any(aws, bucket, GAUGES_KEY, Gauges)


def write_gauges(aws: Aws, bucket: str, gauges: Gauges) -> None:
    _write(aws, bucket, GAUGES_KEY, gauges)


def read_export_state(aws: Aws, bucket: str) -> ExportState | None:
    return _read_if_any(aws, bucket, EXPORT_STATE_KEY, ExportState)


def write_export_state(aws: Aws, bucket: str, state: ExportState) -> None:
    _write(aws, bucket, EXPORT_STATE_KEY, state)


def write_decision(aws: Aws, bucket: str, decision: Decision) -> str:
    """Saves a decision, and returns its key. Keys sort by time."""
    moment = decision.snapshot.now
    milliseconds = int(moment % 1 * 1000)
    key = f"{SNAPSHOTS}{rfc3339(moment)}-{milliseconds:03}{uuid.uuid4().hex[:8]}.json.gz"
    _write(aws, bucket, key, decision)
    return key


def read_decision(aws: Aws, bucket: str, key: str) -> Decision | None:
    return _read_if_any(aws, bucket, key, Decision)


def decision_keys(aws: Aws, bucket: str, since: float) -> list[str]:
    """Returns the keys of the decisions saved since a given time, oldest first."""
    objects = aws.collect(
        "s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=SNAPSHOTS, StartAfter=SNAPSHOTS + rfc3339(since)
    )
    return [s3_object["Key"] for s3_object in objects]


def write_rerun(aws: Aws, bucket: str, replay: str, key: str, rerun: ReplayReport) -> None:
    """Saves what the replay named `replay` made of the decision at `key`."""
    _write(aws, bucket, f"{REPLAYS}{replay}/{key}", rerun)


def read_rerun(aws: Aws, bucket: str, replay: str, key: str) -> ReplayReport | None:
    return _read_if_any(aws, bucket, f"{REPLAYS}{replay}/{key}", ReplayReport)


def count_reruns(aws: Aws, bucket: str, replay: str) -> int:
    """Returns how many decisions the replay has planned again so far."""
    return len(aws.collect("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=f"{REPLAYS}{replay}/"))


def _read_if_any(aws: Aws, bucket: str, key: str, content_type: type[Content]) -> Content | None:
    """Returns the object's content, or None if the object is missing or this version cannot read it."""
    try:
        content = msgspec.json.decode(gzip.decompress(_read(aws, bucket, key)), type=content_type)
    except AwsError as error:
        if error.code == "NoSuchKey":
            return None
        raise
    except (msgspec.DecodeError, gzip.BadGzipFile, EOFError, zlib.error):
        return None
    return content if content.format == FORMAT else None


def _write(aws: Aws, bucket: str, key: str, content: object) -> None:
    body = gzip.compress(msgspec.json.encode(content), _GZIP_LEVEL)
    aws.call("s3", "put_object", Bucket=bucket, Key=key, Body=body)


def _read(aws: Aws, bucket: str, key: str) -> bytes:
    with translated_errors("s3", "get_object"):  # reading the body can fail after the call has succeeded
        return bytes(aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"].read())
