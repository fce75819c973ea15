"""Whatever is put in whichever field, the answer is a configuration or findings, never a traceback.

FUZZ_RUNS sets the number of randomly damaged inputs, and FUZZ_SEED the first seed.
"""

import copy
import io
import os
import random

import pytest

from joiner.manifests import reader, yaml_writer
from joiner.manifests.findings import InvalidInputError, Severity
from joiner.planning import planner
from joiner.state import bucket
from joiner_cli import offline
from tests.documents import NOW, ZONES, as_yaml, small_catalog
from tests.manifests.fuzzing import SEEDS, damaged_input, holder_of, paths

ODD_VALUES = [None, "x y", -1, True, [], [["x"]], {"x": {"y": 1}}]
FUZZ_RUNS = int(os.environ.get("FUZZ_RUNS") or 400)
FUZZ_SEED = int(os.environ.get("FUZZ_SEED") or 0)


def is_accepted(data, catalog):
    """Reads, plans and converts the input. Returns False if it is refused, which must be with a place and a reason."""
    try:
        manifests = reader.read(["-"], catalog.types, io.BytesIO(data))
    except InvalidInputError as error:
        refusal = error
    else:
        planner.plan(offline.snapshot(manifests, catalog, ZONES, NOW))
        yaml_writer.dump(manifests.as_v1).encode()
        bucket.encode_config(manifests.config)
        return True
    errors = [finding for finding in refusal.findings if finding.severity is Severity.ERROR]
    assert errors
    assert all(finding.place.file and 0 < len(finding.message.encode()) < 2000 for finding in errors), refusal
    return False


@pytest.mark.parametrize("documents", SEEDS.values(), ids=SEEDS)
def test_any_value_in_any_field_is_read_or_refused(documents):
    catalog, accepted, tried = small_catalog(), 0, 0
    for path in paths(documents):
        for value in ODD_VALUES:
            damaged = copy.deepcopy(documents)
            holder_of(damaged, path)[path[-1]] = value
            tried += 1
            accepted += is_accepted(as_yaml(*damaged).encode(), catalog)

    assert 0 < accepted < tried / 2


def test_randomly_damaged_input_is_read_or_refused():
    catalog, accepted = small_catalog(), 0
    for seed in range(FUZZ_SEED, FUZZ_SEED + FUZZ_RUNS):
        try:
            accepted += is_accepted(damaged_input(random.Random(seed)), catalog)
        except Exception as error:
            error.add_note(f"to repeat: FUZZ_SEED={seed} FUZZ_RUNS=1")
            raise

    assert FUZZ_RUNS // 20 <= accepted <= FUZZ_RUNS * 0.9 + 1
