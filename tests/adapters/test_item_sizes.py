"""The largest record of each kind fits DynamoDB's limits: 400 KB an item, and 100 items and 4 MB a transaction."""

import uuid

import msgspec
import pytest
from msgspec.structs import replace

from joiner.aws import fleet
from joiner.model.ec2.create_fleet import Override
from joiner.model.records import disruptions, history
from joiner.model.records.backoffs import BackOff, workload_key
from joiner.model.records.disruptions import RemovedNode, Target
from joiner.model.records.node_claims import Launch
from joiner.model.records.reasons import Reason
from joiner.model.records.state import State
from joiner.planning.backoff import back_off
from joiner.state import history_table, table
from tests.documents import NOW
from tests.stored.goldens import FakeTable

MAX_ITEM_BYTES = 400 * 1024
LONGEST_NAME = "n" * 253
DISRUPTION = disruptions.begin(Reason.UNDERUTILIZED, Target("i-" + "0" * 17, "p" * 63, NOW, LONGEST_NAME), NOW)


def written(*records):
    """Returns the records as stored, and the size of each item as DynamoDB counts it."""
    aws = FakeTable()
    stored = table.Table(aws, "table", None).write(records)
    items = [put["Item"] for put in aws.puts]
    assert list(map(table._decode, items)) == stored
    return stored, [
        sum(len((name + text).encode()) for name, value in item.items() for text in value.values()) for item in items
    ]


def largest(record):
    """Returns the record with every list of names and every message far too long, including any that is added later."""
    names = tuple(f"{number}{LONGEST_NAME}" for number in range(5000))
    fields = msgspec.structs.fields(record)
    lists = {field.name: names for field in fields if field.name != "targets" and str(field.type).startswith("tuple")}
    texts = {field.name for field in fields if field.type is str} - {"id", "revision", "command", "pool"}
    return replace(record, **lists, **dict.fromkeys(texts, "\0" * 500_000))


@pytest.mark.parametrize(
    "record",
    [
        DISRUPTION,
        BackOff(id="id", keys=(), reason="", until=NOW),
        RemovedNode(id="id", pool="p" * 63, capacity={"cpu": 1}, idle_since=NOW, left_at=NOW),
    ],
    ids=lambda record: type(record).__name__,
)
def test_a_record_with_lists_of_any_length_fits_an_item(record):
    _, (size,) = written(largest(record))

    assert 50_000 < size < MAX_ITEM_BYTES


def test_the_disruption_of_the_fullest_node_loses_nothing():
    uids = tuple(str(uuid.UUID(int=number)) for number in range(737))
    workloads = tuple(f"production/ReplicaSet/preview-{uid}-5d9f8c7b6d" for uid in uids)
    nodes = tuple(f"ip-10-100-100-{number}.ap-southeast-2.compute.internal" for number in range(737))
    full = replace(DISRUPTION, workloads=workloads, destinations=nodes, tolerating_pod_uids=uids, replacements=uids)

    (stored,), _ = written(full)

    assert replace(stored, revision="") == full


def test_the_back_off_of_the_longest_workload_has_an_id_that_fits_a_sort_key():
    record = back_off(State(), [workload_key(f"{'n' * 63}/{LONGEST_NAME}/{LONGEST_NAME}")], "why", NOW)

    assert len(record.id.encode()) <= 1024


def test_a_launch_with_any_number_of_offerings_and_the_longest_tags_fits_an_item():
    overrides = [
        Override(f"{'t' * 125}{number % 50}", "u7inh-32tb.480xlarge", "ap-northeast-1-tpe-1a", "s" * 24, "a" * 21)
        for number in range(20_000)
    ]
    tags = {f"{number:02}{'𠀀' * 126}": "𠀀" * 256 for number in range(44)} | {str(n): "v" * 256 for n in range(5)}
    request = fleet.build_request("t" * 32, overrides, "spot", 50, tags, "context", is_ranked=True)

    _, (size,) = written(Launch(id="t" * 32, request=request, claims=("c" * 35,) * 50, created_at=NOW))

    assert size < MAX_ITEM_BYTES


@pytest.mark.parametrize(
    ("record", "count", "groups"), [(DISRUPTION, 200, 3), (largest(DISRUPTION), 25, 4)], ids=["many", "large"]
)
def test_records_are_split_into_transactions_that_fit(record, count, groups):
    records = [replace(record, id=str(number)) for number in range(count)]

    transactions = list(table.in_transactions(records))

    assert ([each for group in transactions for each in group], len(transactions)) == (records, groups)
    assert all(len(group) < 100 and sum(written(*group)[1]) < 4_000_000 for group in transactions)


@pytest.mark.parametrize("count", [1, 50, table.MAX_WRITES])
def test_the_history_of_a_transaction_fits_an_item(count):
    entry = history.called_off(largest(DISRUPTION), "\0" * 500_000, NOW)

    body = history_table.encode([entry] * count, NOW)["body"]["S"]

    assert 300_000 < len(body.encode()) < MAX_ITEM_BYTES - 1000
