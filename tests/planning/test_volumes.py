"""Claims that are shared, lost or half bound, and the default StorageClass."""

import pytest

from tests import documents as d

BOUND = {"pv.kubernetes.io/bind-completed": "yes"}
GP3 = d.storage_class("gp3")


def volume(**metadata):
    spec = {"storageClassName": "gp3", "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": "vol-1"}}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "vol", **metadata}, "spec": spec}


def claim(phase, annotations=None, storage_class="gp3"):
    metadata = {"name": "store", "annotations": annotations or {}}
    return d.volume_claim("store", storage_class, "vol") | {"metadata": metadata, "status": {"phase": phase}}


def users(count, cpu="50m", name="worker"):
    return d.deployment(name, count, cpu, "10Mi", volumes=d.mounting("store"))


@pytest.mark.parametrize("shared", [[d.volume_claim("store", "gp3")], [claim("Bound", BOUND), volume()]])
def test_pods_that_share_a_read_write_once_volume_get_one_node_and_one_attachment(shared):
    """Two small nodes would be cheaper, and none could attach 35 volumes."""
    plan = d.plan_of(d.node_pool(), GP3, *shared, users(35), users(3, "1500m", "heavy"))

    assert ([len(node.pods) for node in plan.launch], plan.unschedulable) == ([38], ())


def test_sharers_that_fit_on_no_one_node_get_no_second_node():
    plan = d.plan_of(d.node_pool(), GP3, d.volume_claim("store", "gp3"), users(3, "7"))

    assert [len(node.pods) for node in plan.launch] == [2]
    assert ["ReadWriteOnce" in entry.reason for entry in plan.unschedulable] == [True]


@pytest.mark.parametrize(("metadata", "launches"), [({}, 0), ({"deletionTimestamp": "2027-01-15T08:00:10Z"}, 1)])
def test_no_node_is_launched_for_a_pod_whose_volume_a_running_pod_keeps_on_a_full_node(metadata, launches):
    holder = d.pod("holder", "3", nodeName="full", volumes=d.mounting("store"), metadata=metadata)

    plan = d.plan_of(d.node_pool(), GP3, claim("Bound", BOUND), volume(), d.node("full"), holder, users(1, "2"))

    assert len(plan.launch) == launches
    assert all("is tied to node full" in entry.reason for entry in plan.unschedulable)


def test_a_node_with_sharers_is_replaced_by_one_node():
    old = d.node("old", created="2026-01-01T00:00:00Z")
    pods = d.deployment("worker", 3, nodeName="old", volumes=d.mounting("store"))

    (command,) = d.plan_of(d.node_pool(), GP3, claim("Bound", BOUND), volume(), old, pods).commands

    assert [len(node.pods) for node in command.plan.launch] == [3]


@pytest.mark.parametrize(
    ("objects", "problem"),
    [
        ([claim("Lost", BOUND), volume()], "has lost its volume"),
        ([claim("Pending"), volume()], "is not yet bound"),
        ([d.volume_claim("store", "other", "vol"), volume()], "is not yet bound"),
        ([claim("Bound", BOUND), volume(deletionTimestamp="2027-01-15T07:00:00Z")], "which is being deleted"),
    ],
)
def test_no_node_is_launched_for_a_volume_that_cannot_be_used(objects, problem):
    plan = d.plan_of(d.node_pool(), GP3, *objects, users(1))

    assert plan.launch == ()
    assert [(entry.code, problem in entry.reason) for entry in plan.unschedulable] == [("VolumeNotReady", True)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("prefix", ["storageclass", "storageclass.beta"])
def test_the_newest_default_class_is_the_default(order, prefix):
    def default_class(name, year, zone):
        annotations = {f"{prefix}.kubernetes.io/is-default-class": "true"}
        metadata = {"name": name, "creationTimestamp": f"{year}-01-01T00:00:00Z", "annotations": annotations}
        return d.storage_class(name, zone) | {"metadata": metadata}

    classes = [default_class("gp2", 2024, d.ZONES[0]), default_class("gp3", 2026, d.ZONES[1])][::order]

    (node,) = d.plan_of(d.node_pool(), *classes, d.volume_claim("store", None), users(1)).launch

    assert {offering.zone for offering in node.offerings} == {d.ZONES[1]}


@pytest.mark.parametrize(("fields", "launches"), [({}, 1), ({"status": {"phase": "Pending"}}, 0)])
def test_a_claim_written_for_a_file_system_that_is_made_at_once_counts_as_bound(fields, launches):
    efs = d.storage_class("efs", mode="Immediate") | {"provisioner": "efs.csi.aws.com"}

    plan = d.plan_of(d.node_pool(), efs, d.volume_claim("store", "efs", mode="ReadWriteMany") | fields, users(3))

    assert len(plan.launch) == launches
    assert all("volumeBindingMode is Immediate" in entry.reason for entry in plan.unschedulable)
