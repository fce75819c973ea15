"""An object gets the same verdict from a file and from the API server, and Karpenter's where that is clear."""

import pytest

from joiner.manifests import crds, live_objects
from joiner.manifests.findings import InvalidInputError
from joiner.model.config.cluster import Cluster
from tests import documents as d

CLUSTER = Cluster("test")
BOTTLEROCKET = [{"alias": "bottlerocket@latest"}]


def disk(**ebs):
    return [{"deviceName": "/dev/xvda", "ebs": ebs}]


def from_file(*documents):
    try:
        return "warning" if list(d.read(*documents).findings) else "valid"
    except InvalidInputError:
        return "error"


def from_cluster(pool, node_class):
    try:
        accepted = live_objects.read_class(node_class, CLUSTER)
        classes, user_data = {"default": accepted.node_class}, {"default": accepted.user_data}
        pool_warnings = live_objects.read_pool(pool, CLUSTER, classes, user_data, d.all_types()).warnings
    except live_objects.RefusedError:
        return "error"
    return "warning" if accepted.warnings or pool_warnings else "valid"


@pytest.mark.parametrize(
    ("pool", "node_class", "verdict"),
    [
        ({}, {}, "valid"),
        ({"requirements": [d.needs(d.FAMILY, "In", "m12z")]}, {}, "warning"),
        ({"requirements": [d.needs("karpenter.k8s.aws/instance-cpu", "In", "3")]}, {}, "error"),
        ({"requirements": [d.needs(d.CAPACITY_TYPE, "In", "spot", "capacity-block")]}, {}, "warning"),
        ({"requirements": [d.needs(d.CAPACITY_TYPE, "In", "capacity-block")]}, {}, "error"),
        ({"requirements": [d.needs("karpenter.k8s.aws/instance-tenancy", "In", "default", "host")]}, {}, "warning"),
        ({"disruption": {"budgets": [{"nodes": "1", "reasons": ["Unhealthy"]}]}}, {}, "valid"),
        ({}, {"blockDeviceMappings": disk(volumeSize="64Ti")}, "valid"),
        ({}, {"blockDeviceMappings": disk(volumeSize="100Ti")}, "error"),
        ({}, {"blockDeviceMappings": disk(volumeSize="17Ti", volumeType="gp2")}, "error"),
        ({}, {"blockDeviceMappings": disk(volumeSize="20Gi", kmsKeyID="alias/nodes")}, "warning"),
        ({}, {"blockDeviceMappings": disk(volumeSize="20Gi", kmsKeyID="arn:aws:kms:us-east-1:1:key/a")}, "valid"),
        ({}, {"connectionTracking": {}}, "warning"),
        ({}, {"kubelet": {"shutdownGracePeriod": "30s", "logging": {"verbosity": 2}, "registryPullQPS": 0}}, "valid"),
        ({}, {"kubelet": {"shutdownGracePeriod": 30}}, "error"),
        ({}, {"kubelet": {"registryPullQPS": "ten"}}, "error"),
        ({}, {"kubelet": {"logging": {"verbosty": 2}}}, "error"),
        ({}, {"kubelet": {"evictionMinimumReclaim": {"memory.free": "200Mi"}}}, "error"),
        ({}, {"kubelet": {"evictionHard": {"memory.available": "100%"}}}, "valid"),
        ({}, {"kubelet": {"evictionHard": {"memory.available": "100%"}}, "amiSelectorTerms": BOTTLEROCKET}, "error"),
        ({}, {"role": "Node-${CLUSTER_NAME}"}, "error"),
        ({}, {"tags": {"team": "launch \N{ROCKET}"}}, "valid"),
    ],
)
def test_a_file_and_a_live_object_get_the_same_verdict(pool, node_class, verdict):
    documents = d.node_pool(**pool), d.node_class(**node_class)

    assert (from_file(*documents), from_cluster(*documents)) == (verdict, verdict)


def test_a_buffer_with_no_size_is_empty():
    spec = {"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "web"}}
    buffer = {
        "apiVersion": "autoscaling.x-k8s.io/v1beta1",
        "kind": "CapacityBuffer",
        "metadata": {"name": "later"},
        "spec": spec,
    }

    assert from_file(d.node_pool(), buffer) == "warning"
    assert d.snapshot_of(d.node_pool(), buffer, d.deployment("web", 2)).placeholders == []


def test_every_field_of_the_definitions_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field.get("items", field), f"{path}.{name}")

    schemas = [each["spec"]["versions"][0]["schema"]["openAPIV3Schema"] for each in crds.definitions()]

    assert [list(undescribed(schema, "")) for schema in schemas] == [
        [".metadata"]
    ] * 4  # which the API server describes
