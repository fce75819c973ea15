"""What `joiner validate` says of a pool's standby setting."""

import pytest

from joiner.manifests.findings import InvalidInputError
from tests.documents import CAPACITY_TYPE, FAMILY, as_yaml, cluster, needs, node_class, node_pool, read_text


def findings(standby, pool=None, **class_spec):
    settings = cluster(pools={"default": {"standby": {"nodes": 2, "instanceType": "m7i.xlarge"} | standby}})
    try:
        return "\n".join(map(str, read_text(as_yaml(settings, pool or node_pool(), node_class(**class_spec))).findings))
    except InvalidInputError as error:
        return str(error)


def test_a_sound_setting_has_no_finding():
    assert "standby" not in findings({"images": ["example.com:5000/team/app@sha256:" + "ab" * 32]})


@pytest.mark.parametrize(
    ("standby", "pool", "message"),
    [
        ({"instanceType": "m7i.xlarg"}, None, "m7i.xlarge"),
        ({}, node_pool(requirements=[needs(FAMILY, "In", "c7i")]), "rules out m7i.xlarge"),
        ({}, node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")]), "only on-demand instances can be stopped"),
        ({}, node_pool(limits={"cpu": 2}), "over the pool's limit"),
        ({}, node_pool(replicas=2), "static pool"),
        ({"images": ["app:1; reboot"]}, None, "an image such as"),
        ({"nodes": -1}, None, "standby.nodes"),
    ],
)
def test_a_setting_that_could_never_work_is_reported(standby, pool, message):
    assert message in findings(standby, pool)


def test_images_on_an_instance_store_are_warned_of():
    assert "a stop erases" in findings({"images": ["app:1"]}, instanceStorePolicy="RAID0")
