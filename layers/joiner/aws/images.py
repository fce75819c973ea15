"""Finding a node class's machine images."""

import re
from datetime import datetime

from joiner.aws.clients import Aws, Json
from joiner.aws.filters import filters_for
from joiner.aws.instance_types import ARCHITECTURES
from joiner.model.clock import rfc3339
from joiner.model.config.ami_aliases import AL2_ENDED, NEURON, NVIDIA, alias_parameters
from joiner.model.config.cluster import minor_version
from joiner.model.config.node_class import AL2, LAST_AL2_VERSION, Image, NodeClass, Selector
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import Requirement, Term, equal_to

_PARAMETERS_PER_CALL = 10
_RELEASE = re.compile(r"(-v(?=[0-9])|-(?=[0-9]{4}\.[0-9]{2}\.[0-9]{2}$))[0-9][0-9a-f.-]*$")
_DRIVERS = {"nvidia": NVIDIA, "gpu": NVIDIA, "neuron": NEURON}

Found = tuple[tuple[Image, ...], dict[str, float]]  # and those passed over, with the time at which each is old enough


def resolve(aws: Aws, node_class: NodeClass, version: str, now: float, min_age: float) -> Found:
    """Where no image is `min_age` old, as for a new Kubernetes version, the oldest serves: launches must go on."""
    if node_class.alias:
        suits = alias_parameters(*node_class.alias, version)
        values = _parameters(aws, list(suits))
        named = tuple(Image(values[name], term) for name, term in suits.items() if name in values)
        return _aged(aws, named, now, min_age) if named and min_age and node_class.alias[1] == "latest" else (named, {})
    found = {each["ImageId"]: each for selector in node_class.images for each in _describe(aws, selector)}
    usable = [each for each in found.values() if each["Architecture"] in ARCHITECTURES]
    usable.sort(key=lambda each: _merit(each, now, min_age), reverse=True)
    newest = {_suits(each): each["ImageId"] for each in reversed(usable)}
    # An image made for some types comes before a general one, and serves other types only where nothing else does.
    fitted = sorted(newest.items(), key=lambda item: (-len(item[0]), item[0]))
    fallbacks = [(suits[:1], image) for suits, image in fitted if not _tagged_for(found[image])]
    chosen = tuple(Image(image, suits) for suits, image in dict.fromkeys(fitted + fallbacks))
    return chosen, _young(usable, chosen, now, min_age)


def why_none(node_class: NodeClass, version: str) -> str:
    if node_class.alias is None:
        return "amiSelectorTerms match no available image"
    family, release = node_class.alias
    if family == AL2 and minor_version(version) > LAST_AL2_VERSION:
        return f"the cluster runs Kubernetes {version}, and {AL2_ENDED}"
    return f"AWS publishes no {family} image of release {release} for Kubernetes {version}"


def _aged(aws: Aws, named: tuple[Image, ...], now: float, min_age: float) -> Found:
    """An alias names only the newest release. Earlier ones share its owner, and its name up to the release."""
    latest = {each["ImageId"]: each for each in _matching(aws, "image-id", sorted({image.id for image in named}))}
    instead, seen = {}, list[Json]()
    for image in (each for each in latest.values() if now < _created_at(each) + min_age):
        stem, is_release = _RELEASE.subn(r"\1*", image.get("Name", ""))
        line = _matching(aws, "name", [stem], Owners=[image["OwnerId"]]) if is_release else []
        line = [image, *(each for each in line if _created_at(each) < _created_at(image))]
        instead[image["ImageId"]] = max(line, key=lambda each: _merit(each, now, min_age))["ImageId"]
        seen += line
    chosen = tuple(Image(instead.get(each.id, each.id), each.suits) for each in named)
    return chosen, _young(seen, chosen, now, min_age)


def _merit(image: Json, now: float, min_age: float) -> tuple[bool, bool, float, str]:
    """The newest that is old enough, and a deprecated image only where there is no other."""
    is_ripe = not min_age or now >= _created_at(image) + min_age
    return _is_current(image, now), is_ripe, _created_at(image) * (1 if is_ripe else -1), image["ImageId"]


def _young(images: list[Json], chosen: tuple[Image, ...], now: float, min_age: float) -> dict[str, float]:
    due = {each["ImageId"]: _created_at(each) + min_age for each in images if min_age}
    return {image: at for image, at in sorted(due.items()) if now < at and all(each.id != image for each in chosen)}


def _created_at(image: Json) -> float:
    return datetime.fromisoformat(image["CreationDate"]).timestamp() if image.get("CreationDate") else 0


def _matching(aws: Aws, field: str, values: list[str], **query: list[str]) -> list[Json]:
    filters = [{"Name": field, "Values": values}, {"Name": "state", "Values": ["available"]}]
    return aws.collect("ec2", "describe_images", "Images", Filters=filters, MaxResults=1000, **query)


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
