"""Whichever field of a volume, namespace or DaemonSet cannot be decoded, only what depends on the object is held."""

import copy
import json
from unittest import mock

import pytest
from msgspec.structs import replace

from joiner.kube.api import KubeApi
from joiner.planning import planner
from tests import documents as d
from tests.manifests.fuzzing import holder_of, paths

IN_ZONE = {"nodeSelectorTerms": [{"matchExpressions": [d.needs(d.ZONE, "In", d.ZONES[0])]}]}
OBJECTS = {
    "persistentvolumeclaims": [
        d.volume_claim("bound", volume="disk")
        | {
            "metadata": {
                "name": "bound",
                "namespace": "default",
                "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
            }
        },
        d.volume_claim("unbound", "disks") | {"metadata": {"name": "unbound", "namespace": "default"}},
    ],
    "persistentvolumes": [
        {"metadata": {"name": "disk"}, "spec": {"csi": {"driver": "ebs"}, "nodeAffinity": {"required": IN_ZONE}}}
    ],
    "storageclasses": [d.storage_class("disks", d.ZONES[0])],
    "csinodes": [{"metadata": {"name": "idle"}, "spec": {"drivers": [{"name": "ebs", "allocatable": {"count": 9}}]}}],
    "namespaces": [{"metadata": {"name": "shop", "labels": {"team": "red"}}}],
    "daemonsets": [d.daemon_set("agent")],
    "volumeattachments": [{"spec": {"nodeName": "idle", "source": {"persistentVolumeName": "disk"}}}],
}


@pytest.fixture(scope="module")
def cluster():
    """Three nodes that would all be removed, and three pods that would each get a node."""
    elsewhere = {"nodeSelector": {d.FAMILY: "c7i"}}
    return d.snapshot_of(
        d.consolidating(),
        d.node("idle"),
        d.node("stateful", "m7i.4xlarge"),
        d.node("shop", "m7i.4xlarge"),
        d.pod("a", nodeName="stateful", volumes=d.mounting("bound")),
        d.pod("b", nodeName="shop", metadata={"namespace": "shop"}),
        d.pod("bound", volumes=d.mounting("bound"), **elsewhere),
        d.pod("unbound", volumes=d.mounting("unbound"), **elsewhere),
        d.pod("plain", **elsewhere),
    )


def plan_with(cluster, objects):
    def request(_, path):
        return json.dumps({"metadata": {}, "items": objects[path.partition("?")[0].rpartition("/")[2]]}).encode()

    kube = KubeApi(mock.Mock(request=request))
    namespaces = kube.namespaces()
    assert kube.volumes_to_detach(["idle"], cluster.pods) == []
    return planner.plan(
        replace(
            cluster,
            storage=kube.storage(),
            daemon_sets=tuple(kube.daemon_sets()),
            namespaces=namespaces.labels,
            unreadable_namespaces=namespaces.unreadable,
        )
    )


@pytest.mark.parametrize(
    ("path", "pending", "kept"),
    [
        (("persistentvolumeclaims", 0, "spec", "accessModes"), ["bound"], ["stateful"]),
        (("persistentvolumeclaims", 1, "spec"), ["unbound"], []),
        (("persistentvolumes", 0, "spec", "nodeAffinity"), ["bound"], ["stateful"]),
        (("storageclasses", 0, "allowedTopologies"), ["unbound"], []),
        (("storageclasses", 0, "provisioner"), ["unbound"], []),
        (("csinodes", 0, "spec", "drivers"), [], ["idle"]),
        (("namespaces", 0, "metadata", "labels"), [], ["shop"]),
        (("daemonsets", 0, "spec", "template"), [], []),
    ],
    ids=str,
)
def test_only_what_depends_on_an_unreadable_object_is_held(cluster, path, pending, kept):
    objects = copy.deepcopy(OBJECTS)
    holder_of(objects, path)[path[-1]] = 5

    plan = plan_with(cluster, objects)

    assert [each.pod.name for each in plan.unschedulable] == pending
    assert all("cannot read" in each.reason for each in plan.unschedulable)
    assert [each.node for each in plan.blocked if each.code == "SetAside"] == kept
    assert plan.remove


@pytest.mark.parametrize("kind", [kind for kind in OBJECTS if kind != "volumeattachments"])
def test_no_field_keeps_a_plain_pod_from_its_node(cluster, kind):
    for path in paths(OBJECTS[kind][0], (kind, 0)):
        for value in (None, [5]):
            objects = copy.deepcopy(OBJECTS) | {"volumeattachments": [{"spec": 5}]}
            holder_of(objects, path)[path[-1]] = value

            plan = plan_with(cluster, objects)

            assert "plain" in {pod.name for new in plan.launch for pod in new.pods}, path
