"""Creating what a user's node classes select, so that their own manifests work in the sandbox unchanged."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

from joiner.model.config.node_class import NodeClass, Selector
from joiner_sandbox.cloud.images import Images, MachineImage, image_id_for

_ARCHITECTURES = ("x86_64", "arm64")


class ResourceSeeder:
    def __init__(self, ec2: Any, images: Images, zones: Sequence[str]) -> None:
        self._ec2, self._images, self._zones = ec2, images, zones
        self.vpc: str = ec2.create_vpc("10.0.0.0/16").id
        self.placement_groups: list[dict[str, Any]] = []
        self._subnets = 0
        self._done: set[str] = set()

    def seed(self, node_class: NodeClass) -> None:
        for index, selector in self._new("subnet", node_class.subnets):
            for zone in [self._zones[index % len(self._zones)]] if selector.id else self._zones:
                self.add_subnet(zone, _example_tags(selector), selector.id)
        for _, selector in self._new("group", node_class.security_groups):
            with _fixed_id("security_groups.random_security_group_id", selector.id):
                name = _example(selector.name) or f"group-{len(self._done)}"
                self._ec2.create_security_group(name, "sandbox", self.vpc, force=True).add_tags(_example_tags(selector))
        for index, selector in self._new("image", node_class.images):
            self._add_images(node_class.family, index, selector)
        for _, selector in self._new("placement", filter(None, [node_class.placement_group])):
            group = {"GroupId": selector.id or f"pg-{len(self._done):017x}", "GroupName": selector.name or selector.id}
            self.placement_groups.append(group | {"State": "available", "Strategy": "partition", "PartitionCount": 7})

    def add_subnet(self, zone: str, tags: dict[str, str], subnet_id: str = "", prefix: int = 22) -> str:
        self._subnets += 1
        with _fixed_id("subnets.random_subnet_id", subnet_id):
            subnet = self._ec2.create_subnet(self.vpc, f"10.0.{4 * self._subnets}.0/{prefix}", availability_zone=zone)
        subnet.add_tags(tags)
        return str(subnet.id)

    def _add_images(self, family: str, index: int, selector: Selector) -> None:
        system = "Windows" if family.startswith("Windows") else family
        if selector.ssm_parameter.startswith("/aws/service/"):
            return
        # An id says nothing of its image, so a list of them is taken to alternate between the architectures.
        single = selector.id or selector.ssm_parameter
        named = [arch for arch in _ARCHITECTURES if arch in selector.name + selector.ssm_parameter]
        for arch in named or ([_ARCHITECTURES[index % 2]] if single else _ARCHITECTURES):
            owner = {"owner_id": selector.owner} if selector.owner.isdigit() else {"owner_alias": selector.owner}
            image_id = self._images.add(
                selector.id or image_id_for(f"{selector}/{arch}"),
                MachineImage(system, arch, ("nvidia", "neuron")),
                _example_tags(selector),
                name=_example(selector.name) or "sandbox",
                **owner,
            )
            if selector.ssm_parameter:
                self._images.parameters[selector.ssm_parameter] = image_id

    def _new(self, kind: str, selectors: Iterable[Selector]) -> Iterable[tuple[int, Selector]]:
        for index, selector in enumerate(selectors):
            if (key := f"{kind}/{selector}") not in self._done:
                self._done.add(key)
                yield index, selector


def _example(pattern: str) -> str:
    return re.sub(r"[*?]", "x", pattern)


def _example_tags(selector: Selector) -> dict[str, str]:
    return {key: _example(value) for key, value in selector.tags.items()}


def _fixed_id(generator: str, wanted: str) -> Any:
    return mock.patch(f"moto.ec2.models.{generator}", return_value=wanted) if wanted else contextlib.nullcontext()
