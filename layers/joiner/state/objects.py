"""What outgrows a table item, in S3: the configuration, the catalogue and the verdict on each node."""

import gzip
import zlib
from typing import TypeVar

import msgspec

from joiner.aws.clients import Aws, AwsError, translated_errors
from joiner.model.catalog import Catalog
from joiner.model.cluster import Config
from joiner.model.verdicts import Verdicts

FORMAT = 1
_CATALOG_KEY = "catalog.json.gz"
_VERDICTS_KEY = "verdicts.json.gz"

Rewritable = TypeVar("Rewritable", Catalog, Verdicts)


class ConfigError(Exception):
    """The configuration cannot be read. That is never taken to mean that there are no pools."""


def encode_config(config: Config) -> bytes:
    return msgspec.json.encode(config, order="deterministic")


def read_config(aws: Aws, bucket: str, key: str) -> Config:
    try:
        config = msgspec.json.decode(_read(aws, bucket, key), type=Config)
    except (AwsError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read the configuration s3://{bucket}/{key}: {error}") from error
    if config.format != FORMAT:
        raise ConfigError(
            f"the configuration has format {config.format}, and this version reads {FORMAT}; deploy again"
        )
    return config


def read_catalog(aws: Aws, bucket: str) -> Catalog | None:
    return _read_rewritable(aws, bucket, _CATALOG_KEY, Catalog)


def write_catalog(aws: Aws, bucket: str, catalog: Catalog) -> None:
    _write(aws, bucket, _CATALOG_KEY, catalog)


def read_verdicts(aws: Aws, bucket: str) -> Verdicts | None:
    return _read_rewritable(aws, bucket, _VERDICTS_KEY, Verdicts)


def write_verdicts(aws: Aws, bucket: str, verdicts: Verdicts) -> None:
    _write(aws, bucket, _VERDICTS_KEY, verdicts)


def _read_rewritable(aws: Aws, bucket: str, key: str, kind: type[Rewritable]) -> Rewritable | None:
    """None where there is none that this version can read. Consolidate then writes it again."""
    try:
        content = msgspec.json.decode(gzip.decompress(_read(aws, bucket, key)), type=kind)
    except AwsError as error:
        if error.code == "NoSuchKey":
            return None
        raise
    except (msgspec.DecodeError, gzip.BadGzipFile, EOFError, zlib.error):
        return None
    return content if content.format == FORMAT else None


def _write(aws: Aws, bucket: str, key: str, content: object) -> None:
    aws.call("s3", "put_object", Bucket=bucket, Key=key, Body=gzip.compress(msgspec.json.encode(content), 6))


def _read(aws: Aws, bucket: str, key: str) -> bytes:
    with translated_errors("s3", "get_object"):
        return bytes(aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"].read())
