"""Items as a release stored them must open whole in every later one. Add a file for a new format; never edit one."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec

from joiner.state.table import Table


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_format_1_items_open_with_every_field():
    items = json.loads((Path(__file__).parent / "format_1/earlier_items.json").read_text())

    state = Table(SimpleNamespace(collect=lambda *_, **__: items), "table", None).read()

    records = {record.id: record for kind in msgspec.structs.astuple(state) for record in kind}
    assert (state.unreadable, len(records)) == ((), 7)
    for item in items:
        assert contains(json.loads(msgspec.json.encode(records[item["id"]["S"]])), json.loads(item["body"]["S"]))
