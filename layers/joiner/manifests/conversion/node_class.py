"""Converts an AWSNodeTemplate or an EC2NodeClass of any version to a v1 EC2NodeClass."""

import re

from joiner.manifests.conversion import aws_node_template
from joiner.manifests.documents import CLASS_GROUP, version_of
from joiner.manifests.findings import Findings
from joiner.manifests.schema.node_class import FAMILIES
from joiner.manifests.tree import Map
from joiner.model.config.ami_aliases import AL2_ENDED_MESSAGE
from joiner.model.config.cluster import minor_version
from joiner.model.config.node_class import AL2, AL2023, CUSTOM, LAST_AL2_VERSION

# The tags that say which autoscaler, pool or cluster owns an instance, and those that AWS reserves.
_OWNERSHIP_TAGS = re.compile(
    r"karpenter\.sh/(?:nodepool|nodeclaim|provisioner-name|managed-by)|karpenter\.k8s\.aws/ec2nodeclass"
    r"|kubernetes\.io/cluster/.*|eks:eks-cluster-name|joiner\.dev/.*|aws:.*"
)
_FAMILIES_WITH_ALIAS = {family.lower() for family in FAMILIES if family != CUSTOM}
_VERSION_ADVICE = "If the cluster runs 1.32 or older, say so in the Cluster document's kubernetesVersion"
# The root volume that Karpenter's Ubuntu family had by default.
_UBUNTU_ROOT_VOLUME = {
    "deviceName": "/dev/sda1",
    "rootVolume": True,
    "ebs": {"volumeSize": "20Gi", "volumeType": "gp3", "encrypted": True},
}


def to_v1(document: Map, kubernetes_version: str | None, findings: Findings) -> None:
    """Converts a class's document in place. `kubernetes_version` is None if the Cluster document does not give it."""
    version = version_of(document)
    if document["kind"] == "AWSNodeTemplate":
        aws_node_template.to_node_class(document, findings)
    document.put("apiVersion", f"{CLASS_GROUP}/v1")
    spec = document.at("spec")
    if version != "v1":
        spec.ensure("metadataOptions").put_default("httpPutResponseHopLimit", 2)  # v1 lowered the default to 1
    if version == "v1alpha1" and spec.get("amiFamily") is None:
        _set_default_family(spec, kubernetes_version, findings)
    if spec.text("amiFamily").lower() == "ubuntu":
        _convert_ubuntu(spec, findings)
    else:
        _set_default_alias(spec, version, findings)
    for term in spec.seq("amiSelectorTerms").maps():
        _repair_alias_case(term, findings)
        _check_al2_alias(term, kubernetes_version, findings)
    tags = spec.at("tags")
    for key in list(tags):
        if _OWNERSHIP_TAGS.fullmatch(key):
            findings.warning(tags.place_of(key), "this tag marks who owns an instance, and is not copied; remove it")
            del tags[key]


def _has_al2_images(kubernetes_version: str | None) -> bool:
    """Whether the cluster is known to run a Kubernetes version that AL2 has images for."""
    return kubernetes_version is not None and minor_version(kubernetes_version) <= LAST_AL2_VERSION


def _set_default_family(spec: Map, kubernetes_version: str | None, findings: Findings) -> None:
    """Sets amiFamily to v1alpha1's default of AL2, or to AL2023 with a warning if AL2 may have no image."""
    # An image that the user selected was built for AL2's bootstrap script, whatever the cluster's version.
    if _has_al2_images(kubernetes_version) or spec.get("amiSelectorTerms"):
        spec.put("amiFamily", AL2)
        return
    message = "unset means AL2, which has no images after Kubernetes 1.32, so AL2023 is used; set amiFamily: AL2023"
    findings.warning(spec.place_of("amiFamily"), message if kubernetes_version else f"{message}. {_VERSION_ADVICE}")
    spec.put("amiFamily", AL2023)


def _convert_ubuntu(spec: Map, findings: Findings) -> None:
    """Replaces the Ubuntu family, which v1 dropped, with AL2. That works only if the class selects its own images."""
    place = spec.place_of("amiFamily")
    if spec.get("amiSelectorTerms"):
        findings.warning(place, "v1 has no Ubuntu family; its images boot as AL2's do, so write AL2")
    else:
        findings.error(place, "v1 has no Ubuntu family; select the image by id or name, and write AL2")
    spec.put("amiFamily", AL2)
    spec.put_default("blockDeviceMappings", [_UBUNTU_ROOT_VOLUME])


def _set_default_alias(spec: Map, version: str, findings: Findings) -> None:
    """Selects the family's latest image if the class selects none, as Karpenter did before v1."""
    family = spec.text("amiFamily").lower()
    if spec.get("amiSelectorTerms") or family not in _FAMILIES_WITH_ALIAS:
        return
    alias = f"{family}@latest"
    if version == "v1":
        message = f"is required in v1, and is read as [{{alias: {alias}}}]; add that"
        findings.warning(spec.place_of("amiSelectorTerms"), message)
    spec.put("amiSelectorTerms", [{"alias": alias}], spec.place_of("amiFamily"))


def _repair_alias_case(term: Map, findings: Findings) -> None:
    """Rewrites an alias such as AL2023@latest with its family in lower case, with a warning."""
    alias = term.text("alias")
    family, at_sign, release = alias.partition("@")
    if at_sign and family != family.lower() and family.lower() in map(str.lower, FAMILIES):
        repaired = f"{family.lower()}@{release}"
        findings.warning(term.place_of("alias"), f"{alias} is read as {repaired}; write it that way")
        term.put("alias", repaired)


def _check_al2_alias(term: Map, kubernetes_version: str | None, findings: Findings) -> None:
    """Refuses an AL2 alias if the cluster is too new for AL2, and warns if the cluster's version is not known."""
    if not term.text("alias").startswith("al2@") or _has_al2_images(kubernetes_version):
        return
    if kubernetes_version:
        findings.error(
            term.place_of("alias"), f"the cluster runs Kubernetes {kubernetes_version}, and {AL2_ENDED_MESSAGE}"
        )
    else:
        findings.warning(term.place_of("alias"), f"{AL2_ENDED_MESSAGE}. {_VERSION_ADVICE}")
