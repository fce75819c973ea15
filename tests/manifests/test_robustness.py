"""Whatever is put in whichever field, the answer is a configuration or findings, never a traceback."""

import contextlib
import copy
import io

import pytest
import yaml

from joiner.manifests import reader, yaml_writer
from joiner.manifests.findings import InvalidInputError
from joiner.planning import planner
from joiner_cli import offline
from tests.documents import NOW, ZONES, as_yaml, cluster, deployment, example, node, small_catalog
from tests.manifests import test_dialects as old
from tests.manifests.test_faults import SOUND

ODD_VALUES = [None, "x y", -1, True, [], [["x"]], {"x": {"y": 1}}]
SEEDS = {
    "v1": [*yaml.safe_load_all(SOUND)],
    "v1alpha5": [
        *old.LEGACY["inline provider"],
        old.provisioner("b", kubeletConfiguration=old.KUBELET, consolidation={"enabled": True}),
        old.template(),
    ],
    "v1beta1": old.LEGACY["v1beta1"],
    "others": [cluster(pools={"a": {"limits": {"cpu": 1}}}, triggers=["watch"]), deployment("web", 1), node("one")],
    **{name: example(name) for name in ("sleep", "commitments", "headroom", "rollout", "static-pool")},
}


def paths(value, prefix=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*prefix, key)
        if isinstance(item, dict | list):
            yield from paths(item, (*prefix, key))


@pytest.mark.parametrize("documents", SEEDS.values(), ids=SEEDS)
def test_any_value_in_any_field_is_read_or_refused(documents):
    catalog, accepted, tried = small_catalog(), 0, 0
    for *parents, last in paths(documents):
        for value in ODD_VALUES:
            holder = damaged = copy.deepcopy(documents)
            for key in parents:
                holder = holder[key]
            holder[last] = value
            tried += 1
            with contextlib.suppress(InvalidInputError):
                manifests = reader.read(["-"], catalog.types, io.BytesIO(as_yaml(*damaged).encode()))
                planner.plan(offline.snapshot(manifests, catalog, ZONES, NOW))
                yaml_writer.dump(manifests.as_v1)
                accepted += 1

    assert 0 < accepted < tried / 2
