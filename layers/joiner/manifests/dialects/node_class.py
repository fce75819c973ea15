"""Any version of a node class as a v1 EC2NodeClass."""

import re

from joiner.manifests.dialects import node_template
from joiner.manifests.documents import CLASS_GROUP, version_of
from joiner.manifests.findings import Findings
from joiner.manifests.schema.node_class import FAMILIES
from joiner.manifests.tree import Map
from joiner.model.config.ami_aliases import AL2_ENDED
from joiner.model.config.cluster import minor_version
from joiner.model.config.node_class import AL2, AL2023, CUSTOM, LAST_AL2_VERSION

_OWNERSHIP_TAGS = re.compile(
    r"karpenter\.sh/(?:nodepool|nodeclaim|provisioner-name|managed-by)|karpenter\.k8s\.aws/ec2nodeclass"
    r"|kubernetes\.io/cluster/.*|eks:eks-cluster-name|joiner\.dev/.*|aws:.*"
)
_STATE_VERSION = "If the cluster runs 1.32 or older, say so in the Cluster document's kubernetesVersion"


def to_v1(document: Map, kubernetes: str | None, findings: Findings) -> None:
    """Converts in place. `kubernetes` is the cluster's version, where the Cluster document gives it."""
    version = version_of(document)
    if document["kind"] == "AWSNodeTemplate":
        node_template.to_node_class(document, findings)
    document.put("apiVersion", f"{CLASS_GROUP}/v1")
    spec = document.at("spec")
    if version != "v1":
        spec.ensure("metadataOptions").default("httpPutResponseHopLimit", 2)  # v1 lowered the default to 1
    has_al2 = kubernetes is not None and minor_version(kubernetes) <= LAST_AL2_VERSION
    if version == "v1alpha1" and spec.get("amiFamily") is None:
        _default_family(spec, has_al2, kubernetes, findings)
    _default_images(spec, version, findings)
    for term in spec.seq("amiSelectorTerms").maps():
        _repair_alias(term, findings)
        if term.text("alias").startswith("al2@") and not has_al2:
            if kubernetes:
                findings.error(term.where("alias"), f"the cluster runs Kubernetes {kubernetes}, and {AL2_ENDED}")
            else:
                findings.warning(term.where("alias"), f"{AL2_ENDED}. {_STATE_VERSION}")
    tags = spec.at("tags")
    for key in [key for key in tags if _OWNERSHIP_TAGS.fullmatch(key)]:
        findings.warning(tags.where(key), "this tag marks who owns an instance, and is not copied; remove it")
        del tags[key]


def _default_family(spec: Map, has_al2: bool, kubernetes: str | None, findings: Findings) -> None:
    # An image that the user chose was built for AL2's bootstrap script, whatever the cluster's version.
    keeps_al2 = has_al2 or bool(spec.get("amiSelectorTerms"))
    if not keeps_al2:
        message = "unset means AL2, which has no images after Kubernetes 1.32, so AL2023 is used; set amiFamily: AL2023"
        findings.warning(spec.where("amiFamily"), message if kubernetes else f"{message}. {_STATE_VERSION}")
    spec.put("amiFamily", AL2 if keeps_al2 else AL2023)


def _default_images(spec: Map, version: str, findings: Findings) -> None:
    family, pinned = spec.text("amiFamily"), bool(spec.get("amiSelectorTerms"))
    if family.lower() == "ubuntu":
        if pinned:
            findings.warning(
                spec.where("amiFamily"), "v1 has no Ubuntu family; its images boot as AL2's do, so write AL2"
            )
        else:
            findings.error(
                spec.where("amiFamily"), "v1 has no Ubuntu family; select the image by id or name, and write AL2"
            )
        spec.put("amiFamily", AL2)
        spec.default(
            "blockDeviceMappings",
            [
                {
                    "deviceName": "/dev/sda1",
                    "rootVolume": True,
                    "ebs": {"volumeSize": "20Gi", "volumeType": "gp3", "encrypted": True},
                }
            ],
        )
    elif not pinned and family.lower() in {each.lower() for each in FAMILIES if each != CUSTOM}:
        alias = f"{family.lower()}@latest"
        if version == "v1":
            findings.warning(
                spec.where("amiSelectorTerms"), f"is required in v1, and is read as [{{alias: {alias}}}]; add that"
            )
        spec.put("amiSelectorTerms", [{"alias": alias}], spec.where("amiFamily"))


def _repair_alias(term: Map, findings: Findings) -> None:
    alias = term.text("alias")
    family, at, release = alias.partition("@")
    if at and family != family.lower() and family.lower() in map(str.lower, FAMILIES):
        findings.warning(term.where("alias"), f"{alias} is read as {family.lower()}@{release}; write it that way")
        term.put("alias", f"{family.lower()}@{release}")
