"""Each golden file goes through the real reader and the real writer, and every key and value must come back."""

import json

import msgspec
import pytest

from joiner.state import bucket
from joiner.state.table import Table
from joiner.workflows.runtime.runtime import SETTINGS_PATH, Settings
from tests.stored.goldens import FakeBucket, FakeTable, golden, lost

KINDS = ["claim", "launch", "disruption", "unavailable", "memory", "template", "departure", "brake", "census"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_item_keeps_every_value(kind):
    (item,) = [each for each in golden("items") if each["kind"] == {"S": kind}]
    aws = FakeTable([item])
    table = Table(aws, "table", None)

    (record,) = [each for group in msgspec.structs.astuple(table.read()) for each in group]
    assert not isinstance(record, str), "the item is unreadable"
    table.write([record])

    (put,) = aws.puts
    assert lost(json.loads(item["body"]["S"]), json.loads(put["Item"]["body"]["S"])) == {}
    assert put["Item"] | {name: item[name] for name in ("body", "revision")} == item
    assert list(put["ExpressionAttributeValues"].values()) == [item["revision"]]


@pytest.mark.parametrize(
    ("name", "read", "write"),
    [
        ("catalog", bucket.read_catalog, bucket.write_catalog),
        ("live_pools", bucket.read_live_pools, bucket.write_live_pools),
        ("verdicts", bucket.read_explanations, bucket.write_explanations),
        ("pod_verdicts", bucket.read_pod_explanations, bucket.write_pod_explanations),
    ],
)
def test_an_object_keeps_its_key_and_every_value(name, read, write):
    stored = golden(name)
    aws = FakeBucket(**stored)

    write(aws, "bucket", read(aws, "bucket"))

    assert lost([stored], aws.written) == {}


def test_a_decision_keeps_the_time_in_its_key_and_every_value():
    stored = golden("decision")
    aws, random_end = FakeBucket(**stored), len("01234567.json.gz")

    bucket.write_decision(aws, "bucket", bucket.read_decision(aws, "bucket", stored["key"]))

    (written,) = aws.written
    assert lost(stored["body"], written["body"]) == {}
    assert written["key"][:-random_end] == stored["key"][:-random_end]
    assert bucket.SNAPSHOT_KEY.fullmatch(stored["key"])


def test_a_rerun_keeps_its_key_and_every_value():
    stored = golden("rerun")
    aws, where = FakeBucket(**stored), ("bucket", "replay-1", golden("decision")["key"])

    bucket.write_rerun(aws, *where, bucket.read_rerun(aws, *where))

    assert lost([stored], aws.written) == {}


def test_the_configuration_keeps_every_value():
    stored = golden("config")

    config = bucket.read_config(FakeBucket("asset.json", stored), "bucket", "asset.json")

    assert lost(stored, json.loads(bucket.encode_config(config))) == {}


def test_the_settings_parameter_keeps_its_path_and_every_value():
    stored = golden("settings")

    settings = msgspec.convert(stored["body"], Settings)

    assert lost(stored, {"path": SETTINGS_PATH, "body": msgspec.to_builtins(settings)}) == {}
