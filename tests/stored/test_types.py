"""What one stored value cannot show: the other values of an enum, and what a key that was left out stands for.

A path starts at a root and follows stored keys. It passes through collections and optional values without a step.
"""

import json

import msgspec
import pytest
from msgspec import inspect

from joiner.model.config.cluster import Config
from joiner.model.config.live_pools import LivePools
from joiner.model.decisions import Decision, ReplayReport
from joiner.model.explanations import Explanations, PodExplanations
from joiner.model.plan import BlockCode, UnschedulableCode
from tests.stored.goldens import golden

ROOTS = {
    "decision": Decision,  # whose snapshot holds the catalogue and every kind of table record
    "config": Config,
    "live_pools": LivePools,
    "verdicts": Explanations,
    "pod_verdicts": PodExplanations,
    "rerun": ReplayReport,
}


def named_types(info):
    if isinstance(info, inspect.StructType | inspect.EnumType):
        return [info]
    inner = [getattr(info, name) for name in ("item_type", "key_type", "value_type") if hasattr(info, name)]
    inner += [*getattr(info, "item_types", ()), *getattr(info, "types", ())]
    return [found for each in inner for found in named_types(each)]


def type_at(path):
    root, *keys = path.split("/")
    info = inspect.type_info(ROOTS[root])
    for key in keys:
        (info,) = named_types({field.encode_name: field.type for field in info.fields}[key])
    return info


def defaults_of(info):
    values = {
        field.encode_name: field.default_factory() if field.default is msgspec.NODEFAULT else field.default
        for field in info.fields
        if not field.required
    }
    return json.loads(msgspec.json.encode(values))


@pytest.mark.parametrize(("path", "values"), golden("enums").items(), ids=list(golden("enums")))
def test_an_enum_keeps_every_stored_value(path, values):
    assert set(values) <= {member.value for member in type_at(path).cls}


@pytest.mark.parametrize(("path", "stored"), golden("defaults").items(), ids=list(golden("defaults")))
def test_a_key_that_was_left_out_means_what_it_did(path, stored):
    current = defaults_of(type_at(path))
    for field in type_at(path).fields:  # a default that is itself a record may have gained fields too
        if isinstance(field.default, msgspec.Struct) and (key := field.encode_name) in stored:
            current[key] = {name: value for name, value in current[key].items() if name in stored[key]}

    assert {key: current[key] for key in stored if key in current} == stored


@pytest.mark.parametrize(("name", "enum"), [("verdicts", BlockCode), ("pod_verdicts", UnschedulableCode)])
def test_an_explanation_keeps_every_code(name, enum):
    """These are stored as plain strings, so no path leads to their enums."""
    assert set(golden("codes")[name]) <= {member.value for member in enum}
