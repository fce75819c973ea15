"""Finding a node class's machine images."""

import re

from joiner.aws.clients import Aws, Json
from joiner.aws.filters import filters_for
from joiner.aws.instance_types import ARCHITECTURES
from joiner.model import labels
from joiner.model.classes import AL2, LAST_AL2_VERSION, Image, NodeClass, Selector
from joiner.model.clock import rfc3339
from joiner.model.cluster import minor_version
from joiner.model.image_aliases import AL2_ENDED, NEURON, NVIDIA, alias_parameters
from joiner.model.requirements import Requirement, Term, equal_to

_PARAMETERS_PER_CALL = 10
_DRIVERS = {"nvidia": NVIDIA, "gpu": NVIDIA, "neuron": NEURON}


def resolve(aws: Aws, node_class: NodeClass, version: str, now: float) -> tuple[Image, ...]:
    if node_class.alias:
        suits = alias_parameters(*node_class.alias, version)
        values = _parameters(aws, list(suits))
        return tuple(Image(values[name], term) for name, term in suits.items() if name in values)
    found = {each["ImageId"]: each for selector in node_class.images for each in _describe(aws, selector)}
    usable = [each for each in found.values() if each["Architecture"] in ARCHITECTURES]
    # Newest first, and a deprecated image only where there is no other.
    usable.sort(key=lambda each: (_is_current(each, now), each.get("CreationDate", ""), each["ImageId"]), reverse=True)
    newest = {_suits(each): each["ImageId"] for each in reversed(usable)}
    # An image made for some types comes before a general one, and serves other types only where nothing else does.
    fitted = sorted(newest.items(), key=lambda item: (-len(item[0]), item[0]))
    fallbacks = [(suits[:1], image) for suits, image in fitted if not _tagged_for(found[image])]
    return tuple(Image(image, suits) for suits, image in dict.fromkeys(fitted + fallbacks))


def why_none(node_class: NodeClass, version: str) -> str:
    if node_class.alias is None:
        return "amiSelectorTerms match no available image"
    family, release = node_class.alias
    if family == AL2 and minor_version(version) > LAST_AL2_VERSION:
        return f"the cluster runs Kubernetes {version}, and {AL2_ENDED}"
    return f"AWS publishes no {family} image of release {release} for Kubernetes {version}"


def _suits(image: Json) -> Term:
    """EC2 states only the architecture. AWS's own names, and tags that are instance labels, say the rest."""
    arch = Requirement(labels.ARCH, "In", (ARCHITECTURES[image["Architecture"]],))
    words = re.split(r"[^a-z0-9]+", image.get("Name", "").lower())
    driver = next((requirement for word, requirement in _DRIVERS.items() if word in words), None)
    return (arch, *(_tagged_for(image) or filter(None, [driver])))


def _tagged_for(image: Json) -> Term:
    own = {tag["Key"]: tag["Value"] for tag in image.get("Tags", ())}
    return equal_to({key: own[key] for key in own if key == labels.INSTANCE_TYPE or key.startswith(labels.INSTANCE)})


def _is_current(image: Json, now: float) -> bool:
    return "DeprecationTime" not in image or bool(image["DeprecationTime"] > rfc3339(now))


def _parameters(aws: Aws, names: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for start in range(0, len(names), _PARAMETERS_PER_CALL):
        response = aws.call("ssm", "get_parameters", Names=names[start : start + _PARAMETERS_PER_CALL])
        values |= {each["Name"] + each.get("Selector", ""): each["Value"] for each in response["Parameters"]}
    return values


def _describe(aws: Aws, selector: Selector) -> list[Json]:
    if selector.ssm_parameter:
        values = _parameters(aws, [selector.ssm_parameter]).values()
        return [image for value in values for image in _describe(aws, Selector(id=value))]
    query: Json = {"Filters": [*filters_for(selector, "image-id", "name"), {"Name": "state", "Values": ["available"]}]}
    if selector.owner or selector.name:
        # Anyone can publish an image under any name, so a name alone finds only the account's and Amazon's.
        query["Owners"] = [selector.owner] if selector.owner else ["self", "amazon"]
    return aws.collect("ec2", "describe_images", "Images", IncludeDeprecated=True, MaxResults=1000, **query)
