"""The instance types that the mock EC2 offers, and their prices. The prices are illustrative unless they are set."""

import json
import zlib
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from functools import cached_property

from joiner.aws.clients import Json
from joiner.model.ec2.catalog import SPOT, formula_price
from joiner_local import bundled_types
from joiner_sandbox.cloud.server import page_of


class MockCatalog:
    def __init__(self, zones: Sequence[str], only: Collection[str] | None) -> None:
        self.zones = tuple(zones)
        self.types = {name: kind for name, kind in bundled_types.types(zones).items() if only is None or name in only}
        self.descriptions = {name: bundled_types.descriptions()[name] for name in self.types}
        self.on_demand: dict[str, float] = {}  # by type; to be set before anything asks for a price

    def price(self, instance_type: str, zone: str, capacity_type: str) -> float:
        listed = self.on_demand.get(instance_type) or formula_price(self.types[instance_type])
        if capacity_type != SPOT:
            return listed
        return round(listed * (0.3 + zlib.crc32(f"{instance_type}/{zone}".encode()) % 100 / 500), 6)

    def describe_instance_types(self, parameters: Json) -> Json:
        return page_of(list(self.descriptions.values()), "InstanceTypes", parameters)

    def describe_instance_type_offerings(self, parameters: Json) -> Json:
        offerings = [
            {"InstanceType": name, "LocationType": "availability-zone", "Location": zone}
            for name in self.types
            for zone in self.zones
        ]
        return page_of(offerings, "InstanceTypeOfferings", parameters)

    def describe_spot_price_history(self, parameters: Json) -> Json:
        return page_of(self._spot_history, "SpotPriceHistory", parameters)

    def get_products(self, parameters: Json) -> Json:
        terms = {each["Field"]: each["Value"] for each in parameters["Filters"]}
        metal = terms["productFamily"] == "Compute Instance (bare metal)"
        page = page_of([name for name, kind in self.types.items() if kind.is_metal == metal], "PriceList", parameters)
        return page | {"FormatVersion": "aws_v1", "PriceList": list(map(self._product, page["PriceList"]))}

    def _product(self, name: str) -> str:
        dimension = {"unit": "Hrs", "pricePerUnit": {"USD": f"{self.price(name, '', 'on-demand'):.10f}"}}
        terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}}}}
        return json.dumps({"product": {"attributes": {"instanceType": name}}, "terms": terms})

    @cached_property
    def _spot_history(self) -> list[Json]:
        return [
            {
                "InstanceType": name,
                "AvailabilityZone": zone,
                "ProductDescription": "Linux/UNIX",
                "SpotPrice": f"{self.price(name, zone, SPOT):.6f}",
                "Timestamp": datetime.now(UTC),
            }
            for name, kind in self.types.items()
            if SPOT in kind.capacity_types
            for zone in self.zones
        ]
