"""Resolving a node class's amiSelectorTerms to AMIs.

In this module, a `description` is an image as DescribeImages returns it, and `min_age` is the number of seconds for
which a new image is passed over.
"""

import re
from datetime import datetime
from typing import NamedTuple

from joiner.aws.clients import Aws, Json
from joiner.aws.filters import filters_for
from joiner.aws.instance_types import ARCHITECTURES
from joiner.model.clock import rfc3339
from joiner.model.config.ami_aliases import AL2_ENDED_MESSAGE, NEURON, NVIDIA, alias_parameters
from joiner.model.config.cluster import minor_version
from joiner.model.config.node_class import AL2, LAST_AL2_VERSION, Image, NodeClass, Selector
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import Requirement, Term, equal_to

_PARAMETERS_PER_CALL = 10  # the most that SSM's GetParameters takes
# The release at the end of an image's name: "-v20250101", "-v1.30.0-ca9b9399" or "-2025.01.01".
# Group 1 is the "-v" or "-" that introduces the release.
_RELEASE_SUFFIX = re.compile(r"(-v(?=[0-9])|-(?=[0-9]{4}\.[0-9]{2}\.[0-9]{2}$))[0-9][0-9a-f.-]*$")
# Words in an image's name that stand for drivers, each with the requirement for instance types that use the drivers.
_DRIVER_WORDS = {"nvidia": NVIDIA, "gpu": NVIDIA, "neuron": NEURON}


class ResolvedImages(NamedTuple):
    """The images that a node class launches, and the images that were passed over for their age."""

    chosen: tuple[Image, ...]  # an instance type uses the first image that suits it
    too_young: dict[str, float]  # by image id, the time at which the image is old enough


def resolve(aws: Aws, node_class: NodeClass, version: str, now: float, min_age: float) -> ResolvedImages:
    """Returns the node class's images for the cluster's Kubernetes `version`.

    If no image is `min_age` old, as with a new Kubernetes version, the oldest is chosen, because launches must go on.
    """
    if not node_class.alias:
        return _resolve_selectors(aws, node_class.images, now, min_age)
    family, release = node_class.alias
    requirements = alias_parameters(family, release, version)
    image_ids = _read_parameters(aws, list(requirements))
    images = tuple(Image(image_ids[name], term) for name, term in requirements.items() if name in image_ids)
    if images and min_age and release == "latest":
        return _with_earlier_releases(aws, images, now, min_age)
    return ResolvedImages(images, {})


def no_image_message(node_class: NodeClass, version: str) -> str:
    """Returns the problem to report for a node class that resolves to no image."""
    if node_class.alias is None:
        return "amiSelectorTerms match no available image"
    family, release = node_class.alias
    if family == AL2 and minor_version(version) > LAST_AL2_VERSION:
        return f"the cluster runs Kubernetes {version}, and {AL2_ENDED_MESSAGE}"
    return f"AWS publishes no {family} image of release {release} for Kubernetes {version}"


def _resolve_selectors(aws: Aws, selectors: tuple[Selector, ...], now: float, min_age: float) -> ResolvedImages:
    """Returns the best image that the selector terms match, for each distinct set of image requirements."""
    by_id = {
        description["ImageId"]: description
        for selector in selectors
        for description in _describe_selected(aws, selector)
    }
    usable = [description for description in by_id.values() if description["Architecture"] in ARCHITECTURES]
    # The best image sorts last, and so overwrites the other images with the same requirements.
    usable.sort(key=lambda description: _preference(description, now, min_age))
    best_ids = {_requirements(description): description["ImageId"] for description in usable}
    # An image made for particular instance types has more requirements, and comes before a general image.
    most_specific_first = sorted(best_ids, key=lambda term: (-len(term), term))
    images = [Image(best_ids[term], term) for term in most_specific_first]
    # As a last resort, an image serves any type of its architecture, unless tags restrict the image.
    fallbacks = [
        Image(image.id, (_architecture(by_id[image.id]),)) for image in images if not _tag_requirements(by_id[image.id])
    ]
    chosen = tuple(dict.fromkeys(images + fallbacks))
    return ResolvedImages(chosen, _too_young(usable, chosen, now, min_age))


def _with_earlier_releases(aws: Aws, latest: tuple[Image, ...], now: float, min_age: float) -> ResolvedImages:
    """Returns an alias's `latest` images, with each image younger than `min_age` replaced by an earlier release."""
    latest_ids = sorted({image.id for image in latest})
    by_id = {description["ImageId"]: description for description in _describe_available(aws, "image-id", latest_ids)}
    replacements = {}
    considered: list[Json] = []
    for image_id, description in by_id.items():
        if now < _created_at(description) + min_age:
            releases = [description, *_earlier_releases(aws, description)]
            best = max(releases, key=lambda release: _preference(release, now, min_age))
            replacements[image_id] = best["ImageId"]
            considered += releases
    chosen = tuple(Image(replacements.get(image.id, image.id), image.requirements) for image in latest)
    return ResolvedImages(chosen, _too_young(considered, chosen, now, min_age))


def _earlier_releases(aws: Aws, description: Json) -> list[Json]:
    """Returns the older images with the same owner, and the same name up to the release.

    They are found by name because an alias points only to the newest release.
    """
    name_pattern, has_release = _RELEASE_SUFFIX.subn(r"\1*", description.get("Name", ""))
    if not has_release:
        return []
    releases = _describe_available(aws, "name", [name_pattern], Owners=[description["OwnerId"]])
    return [release for release in releases if _created_at(release) < _created_at(description)]


def _preference(description: Json, now: float, min_age: float) -> tuple[bool, bool, float, str]:
    """Returns a sort key that is greatest for the best image.

    A deprecated image is the last resort. Otherwise the best image is the newest that is old enough or, if all are too
    young, the oldest.
    """
    created_at = _created_at(description)
    is_old_enough = not min_age or now >= created_at + min_age
    age_rank = created_at if is_old_enough else -created_at
    return not _is_deprecated(description, now), is_old_enough, age_rank, description["ImageId"]


def _too_young(descriptions: list[Json], chosen: tuple[Image, ...], now: float, min_age: float) -> dict[str, float]:
    """Returns when each image that is too young, and was not chosen, will be old enough, by image id."""
    if not min_age:
        return {}
    chosen_ids = {image.id for image in chosen}
    old_enough_at = {description["ImageId"]: _created_at(description) + min_age for description in descriptions}
    return {
        image_id: moment
        for image_id, moment in sorted(old_enough_at.items())
        if now < moment and image_id not in chosen_ids
    }


def _created_at(description: Json) -> float:
    if not description.get("CreationDate"):
        return 0
    return datetime.fromisoformat(description["CreationDate"]).timestamp()


def _is_deprecated(description: Json, now: float) -> bool:
    return "DeprecationTime" in description and bool(description["DeprecationTime"] <= rfc3339(now))


def _requirements(description: Json) -> Term:
    """Returns the requirements that an instance type must meet to use the image.

    EC2 states only the architecture. The rest comes from the image's tags or, failing those, from the words that AWS
    puts in the names of its images with drivers.
    """
    architecture = _architecture(description)
    if from_tags := _tag_requirements(description):
        return (architecture, *from_tags)
    name_words = re.split(r"[^a-z0-9]+", description.get("Name", "").lower())
    for word, requirement in _DRIVER_WORDS.items():
        if word in name_words:
            return (architecture, requirement)
    return (architecture,)


def _architecture(description: Json) -> Requirement:
    return Requirement(labels.ARCH, "In", (ARCHITECTURES[description["Architecture"]],))


def _tag_requirements(description: Json) -> Term:
    """Returns a requirement for each of the image's tags whose key is an instance type label."""
    instance_labels = {
        tag["Key"]: tag["Value"]
        for tag in description.get("Tags", ())
        if tag["Key"] == labels.INSTANCE_TYPE or tag["Key"].startswith(labels.INSTANCE_PREFIX)
    }
    return equal_to(instance_labels)


def _read_parameters(aws: Aws, names: list[str]) -> dict[str, str]:
    """Returns the values of the named SSM parameters that exist, by name."""
    values: dict[str, str] = {}
    for start in range(0, len(names), _PARAMETERS_PER_CALL):
        response = aws.call("ssm", "get_parameters", Names=names[start : start + _PARAMETERS_PER_CALL])
        for parameter in response["Parameters"]:
            # SSM returns a name's ":version" or ":label" apart, as the Selector.
            values[parameter["Name"] + parameter.get("Selector", "")] = parameter["Value"]
    return values


def _describe_available(aws: Aws, filter_name: str, values: list[str], **query: list[str]) -> list[Json]:
    filters = [{"Name": filter_name, "Values": values}, {"Name": "state", "Values": ["available"]}]
    return aws.collect("ec2", "describe_images", "Images", Filters=filters, MaxResults=1000, **query)


def _describe_selected(aws: Aws, selector: Selector) -> list[Json]:
    """Returns the available images that a selector term matches, including deprecated images."""
    if selector.ssm_parameter:
        image_ids = _read_parameters(aws, [selector.ssm_parameter]).values()
        return [description for image_id in image_ids for description in _describe_selected(aws, Selector(id=image_id))]
    query: Json = {"Filters": [*filters_for(selector, "image-id", "name"), {"Name": "state", "Values": ["available"]}]}
    if selector.owner:
        query["Owners"] = [selector.owner]
    elif selector.name:
        # Anyone can publish an image under any name, so a name alone matches only the account's and Amazon's images.
        query["Owners"] = ["self", "amazon"]
    return aws.collect("ec2", "describe_images", "Images", IncludeDeprecated=True, MaxResults=1000, **query)
