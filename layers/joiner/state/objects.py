"""What outgrows a table item, in S3: the configuration and the catalogue."""

import gzip
import zlib

import msgspec

from joiner.aws.clients import Aws, AwsError, translated_errors
from joiner.model.catalog import Catalog
from joiner.model.cluster import Config

FORMAT = 1
_CATALOG_KEY = "catalog.json.gz"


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
    """None where there is none that this version can read. It is a cache, and so can be fetched again."""
    try:
        catalog = msgspec.json.decode(gzip.decompress(_read(aws, bucket, _CATALOG_KEY)), type=Catalog)
    except AwsError as error:
        if error.code == "NoSuchKey":
            return None
        raise
    except (msgspec.DecodeError, gzip.BadGzipFile, EOFError, zlib.error):
        return None
    return catalog if catalog.format == FORMAT else None


def write_catalog(aws: Aws, bucket: str, catalog: Catalog) -> None:
    aws.call("s3", "put_object", Bucket=bucket, Key=_CATALOG_KEY, Body=gzip.compress(msgspec.json.encode(catalog), 6))


def _read(aws: Aws, bucket: str, key: str) -> bytes:
    with translated_errors("get_object"):
        return bytes(aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"].read())
