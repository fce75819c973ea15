"""Strings that are stored and later compared. A changed fingerprint drifts nodes; a changed key ends a back-off."""

import msgspec
import pytest

from joiner.model.config.fingerprints import fingerprint
from joiner.model.config.node_class import ResolvedClass
from joiner.model.k8s.pods import PodShape
from joiner.model.node_template import NodeTemplate
from joiner.model.records import backoffs
from joiner.model.records.base import CLAIMS_REBUILT_ID
from joiner.model.records.pauses import PAUSES_ID
from joiner.model.records.state import State
from joiner.planning.backoff import back_off
from tests.documents import read
from tests.stored.goldens import golden


def lowered(case):
    config = read(*golden("fingerprints")[case]["manifests"]).config
    (pool,), (node_class,) = config.pools, config.classes.values()
    return config.cluster, pool, node_class


@pytest.mark.parametrize("case", golden("fingerprints"))
def test_manifests_keep_their_fingerprint(case):
    _, pool, node_class = lowered(case)

    assert fingerprint(pool, node_class).split(" ") == golden("fingerprints")[case]["fingerprint"].split(" ")


def test_the_plain_keys_stay():
    pairs = [
        (backoffs.offering_key("m7i.large", "us-east-1a", "spot"), "m7i.large/us-east-1a/spot"),
        (backoffs.capacity_type_key("spot"), "market/*/spot"),
        (backoffs.capacity_type_key("spot", "web"), "market/web/spot"),
        (backoffs.quota_key("m7i.large", "spot"), "quota/spot/standard/"),
        (backoffs.quota_key("vt1.3xlarge", "on-demand", 12), "quota/on-demand/g/12"),
        (backoffs.subnet_key("subnet-1"), "subnet/subnet-1"),
        (backoffs.reservation_key("cr-1"), "reservation/cr-1"),
        (backoffs.pool_key("web"), "pool/web"),
        (backoffs.node_key("i-1"), "node/i-1"),
        (backoffs.daemon_set_room_key("i-1"), "room/i-1"),
        (backoffs.hand_back_key("web"), "hand-back/web"),
        (backoffs.rebalance_key("i-1"), "at-risk/i-1"),
        (backoffs.workload_key("shop/web"), "workload/shop/web"),
        (backoffs.THROTTLE_ID, "throttle"),
        (PAUSES_ID, "brake"),
        (CLAIMS_REBUILT_ID, "census"),
    ]

    assert [made for made, _ in pairs] == [stored for _, stored in pairs]


def test_a_shape_keeps_its_key():
    """The digest depends on the order of the fields too."""
    stored = golden("digests")["shape"]

    assert backoffs.shape_key("web", msgspec.convert(stored["of"], PodShape)) == stored["key"]


def test_a_pool_keeps_its_key_for_nodes_that_do_not_join():
    stored = golden("digests")["joining"]

    node_template = NodeTemplate(*lowered("everything"), msgspec.convert(stored["of"], ResolvedClass), {})

    assert node_template.join_failure_key == stored["key"]


def test_a_back_off_keeps_its_id_and_keys():
    record = msgspec.to_builtins(back_off(State(), ["workload/b", "workload/a"], "why", 1_800_000_000.25))

    assert (record["id"], record["keys"]) == ("workload/a/1800000000.250", ("workload/a", "workload/b"))
