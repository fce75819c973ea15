import pytest

from joiner.manifests import yaml_writer
from joiner.manifests.findings import InvalidInputError, Severity
from joiner.model.config.node_class import Selector
from joiner.model.config.node_pool import DisruptionBudget
from joiner.model.ec2.catalog import Catalog
from joiner.planning import planner
from joiner_cli import offline
from tests.documents import NOW, ZONES, all_types, as_yaml, cluster, deployment, needs, node, pod, read_text

SELECTORS = {"subnetSelector": {"tier": "private"}, "securityGroupSelector": {"aws-ids": "sg-1, sg-2"}}
TERMS = {"subnetSelectorTerms": [{"tags": {"tier": "private"}}], "securityGroupSelectorTerms": [{"id": "sg-1"}]}


def document(version, kind, name, spec):
    group = "karpenter.sh" if kind in ("Provisioner", "NodePool") else "karpenter.k8s.aws"
    return {"apiVersion": f"{group}/{version}", "kind": kind, "metadata": {"name": name}, "spec": spec}


def provisioner(name="old", **spec):
    return document(
        "v1alpha5", "Provisioner", name, spec if "provider" in spec else {"providerRef": {"name": "old"}} | spec
    )


def template(**spec):
    return document("v1alpha1", "AWSNodeTemplate", "old", SELECTORS | spec)


def beta_pool(name="beta", inner=None, **spec):
    inner = {"nodeClassRef": {"name": "beta"}, "requirements": [], **(inner or {})}
    return document("v1beta1", "NodePool", name, {"template": {"spec": inner}, **spec})


def beta_class(**spec):
    return document("v1beta1", "EC2NodeClass", "beta", {"amiFamily": "Bottlerocket", "role": "Nodes", **TERMS, **spec})


def read(*documents):
    return read_text(as_yaml(*documents))


def plan(manifests):
    return planner.plan(offline.snapshot(manifests, Catalog(all_types()), ZONES, NOW))


def warnings(manifests):
    return "\n".join(each.message for each in manifests.findings if each.severity is Severity.WARNING)


def test_an_old_provisioner_stays_on_demand_and_amd64_and_never_expires_or_scales_down():
    manifests = read(provisioner(), template(), node("idle", pool="old", spec={"unschedulable": True}), pod("a"))

    result, (pool,) = plan(manifests), manifests.config.pools

    offered = [(all_types()[each.instance_type], each.capacity_type) for each in result.launch[0].offerings]
    assert {(kind.arch, capacity_type) for kind, capacity_type in offered} == {("amd64", "on-demand")}
    assert {kind.name[0] for kind, _ in offered} <= set("cmr")
    assert (pool.expire_after, pool.budgets) == (None, (DisruptionBudget("100%"),))
    assert [each.code for each in result.blocked] == ["ConsolidationOff"]


def test_a_provisioner_that_names_types_gets_no_default_categories():
    burstable = provisioner(requirements=[needs("beta.kubernetes.io/instance-type", "In", "t3.large")])

    assert plan(read(burstable, template(), pod("a"))).launch[0].offerings[0].instance_type == "t3.large"


def test_only_a_provisioners_nodes_carry_its_old_label():
    selecting_pod = pod("a", nodeSelector={"karpenter.sh/provisioner-name": "old"})

    assert [
        each.pool
        for each in plan(read(provisioner(), template(), beta_pool(weight=9), beta_class(), selecting_pod)).launch
    ] == ["old"]


@pytest.mark.parametrize(
    ("spec", "policy", "after"),
    [
        ({"ttlSecondsAfterEmpty": 0}, "WhenEmpty", 0),
        ({"consolidation": {"enabled": True}}, "WhenEmptyOrUnderutilized", 0),
        ({"consolidation": {"enabled": True}, "ttlSecondsAfterEmpty": 45}, "WhenEmptyOrUnderutilized", 45),
        ({"consolidation": {"enabled": False}}, "WhenEmpty", None),
    ],
)
def test_a_provisioners_ways_of_scaling_down(spec, policy, after):
    (pool,) = read(provisioner(ttlSecondsUntilExpired=604800, **spec), template()).config.pools

    assert (pool.consolidation_policy, pool.consolidate_after, pool.expire_after) == (policy, after, 604800)


def test_v1beta1_keeps_its_own_defaults():
    manifests = read(beta_pool(inner={"resources": {}}), beta_class())
    (pool,), node_class = manifests.config.pools, manifests.config.classes["beta"]

    assert warnings(manifests) == ""
    assert (pool.requirements, pool.expire_after, pool.consolidate_after, pool.budgets) == (
        (),
        720 * 3600,
        0,
        (DisruptionBudget("10%"),),
    )
    assert (node_class.alias, node_class.metadata_options["HttpPutResponseHopLimit"]) == (("Bottlerocket", "latest"), 2)


def test_old_selectors_become_terms():
    selectors = {
        "subnetSelector": {"Name": "a,b", "tier": "*"},
        "amiSelector": {"aws::name": "app-*", "aws::owners": "self,amazon"},
    }

    node_class = read(provisioner(provider=SELECTORS | selectors)).config.classes["old"]

    assert node_class.subnets == tuple(Selector(tags={"Name": name, "tier": "*"}) for name in "ab")
    assert node_class.security_groups == (Selector(id="sg-1"), Selector(id="sg-2"))
    assert node_class.images == (Selector(name="app-*", owner="self"), Selector(name="app-*", owner="amazon"))
    assert (node_class.family, node_class.role) == ("AL2", "JoinerNodeRole")  # an own image still boots the AL2 way


def test_a_fault_in_an_old_dialect_is_named_as_it_was_written():
    with pytest.raises(InvalidInputError) as refusal:
        read(provisioner(kubeletConfiguration={"maxPods": -1}, ttlSecondAfterEmpty=3), template(launchTemplate="mine"))

    errors = {each.place.field: each.message for each in refusal.value.findings if each.severity is Severity.ERROR}
    assert sorted(errors) == ["spec.kubeletConfiguration.maxPods", "spec.launchTemplate", "spec.ttlSecondAfterEmpty"]
    assert "did you mean ttlSecondsAfterEmpty?" in errors["spec.ttlSecondAfterEmpty"]


@pytest.mark.parametrize(
    ("version", "family", "warned"), [("1.32", "AL2", False), ("1.33", "AL2023", True), (None, "AL2023", True)]
)
def test_an_unset_family_is_al2_only_where_al2_has_images(version, family, warned):
    manifests = read(cluster(kubernetesVersion=version), provisioner(), template())

    assert manifests.config.classes["old"].alias == (family, "latest")
    assert ("AL2023 is used" in warnings(manifests)) == warned


def test_explicit_al2_after_1_32_needs_a_pinned_image():
    pinned = read(cluster(kubernetesVersion="1.33"), beta_class(amiFamily="AL2", amiSelectorTerms=[{"id": "ami-1"}]))

    assert warnings(pinned) == ""
    with pytest.raises(InvalidInputError, match=r"spec\.amiFamily: .* al2023@latest.* or pin an image by id"):
        read(cluster(kubernetesVersion="1.33"), beta_class(amiFamily="AL2"))


def test_pools_that_share_a_class_keep_their_own_kubelet_settings():
    pools = [
        beta_pool("dense", {"kubelet": {"maxPods": 200}}),
        beta_pool("sparse", {"kubelet": {"maxPods": 5}}),
        beta_pool("plain"),
    ]

    config = read(*pools, beta_class()).config

    assert {pool.name: config.classes[pool.node_class].kubelet.max_pods for pool in config.pools} == {
        "dense": 200,
        "sparse": 5,
        "plain": None,
    }


KUBELET = {"podsPerCore": 2, "maxPods": 20, "kubeReserved": {"cpu": "200m"}}
LEGACY = {
    "inline provider": [
        provisioner(
            provider=SELECTORS | {"userData": "#!/bin/sh\necho on\n"},
            labels={"on": "y", "v": "1e3"},
            ttlSecondsAfterEmpty=30,
        )
    ],
    "providerRef": [
        provisioner(kubeletConfiguration=KUBELET, limits={"resources": {"cpu": 20}}),
        provisioner("other"),
        template(),
    ],
    "absent class": [provisioner(kubeletConfiguration=KUBELET)],
    "v1beta1": [
        beta_pool(
            inner={"kubelet": {"maxPods": 7}},
            disruption={"consolidationPolicy": "WhenUnderutilized", "expireAfter": "Never"},
        ),
        beta_class(),
    ],
}


@pytest.mark.parametrize("documents", LEGACY.values(), ids=LEGACY)
def test_converted_manifests_are_v1_and_plan_the_same(documents):
    before = read(*documents, deployment("web", 40, "300m"))

    after = read_text(yaml_writer.dump(before.as_v1))

    assert {each["apiVersion"] for each in before.as_v1} <= {"karpenter.sh/v1", "karpenter.k8s.aws/v1", "apps/v1"}
    assert after.config == before.config
    assert plan(after) == plan(before)
    assert plan(before).launch
    assert warnings(after) == "" or warnings(after).startswith("there is no node class old")
    assert after.as_v1 == before.as_v1
