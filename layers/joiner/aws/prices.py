"""On-demand prices from the Pricing API, and spot prices from EC2."""

import json
from collections import defaultdict
from datetime import UTC, datetime

from joiner.aws.clients import Aws, AwsError

# The Pricing API answers for every region, from a few. Each prefix maps to the nearest.
_PRICING_REGIONS = {"cn": "cn-northwest-1", "ap": "ap-south-1", "eu": "eu-central-1"}
_PRODUCTS = (("Compute Instance", "Shared"), ("Compute Instance (bare metal)", "Dedicated"))


def on_demand(aws: Aws) -> dict[str, float]:
    region = _PRICING_REGIONS.get(aws.region.partition("-")[0], "us-east-1")
    prices: dict[str, float] = {}
    for family, tenancy in _PRODUCTS:
        terms = {
            "regionCode": aws.region,
            "productFamily": family,
            "tenancy": tenancy,
            "operatingSystem": "Linux",
            "preInstalledSw": "NA",
            "capacitystatus": "Used",
            "marketoption": "OnDemand",
        }
        filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in terms.items()]
        query = {"ServiceCode": "AmazonEC2", "Filters": filters, "MaxResults": 100}
        for text in aws.collect("pricing", "get_products", "PriceList", region, **query):
            prices |= _product_price(text)
    return prices


def spot(aws: Aws, now: float) -> dict[str, dict[str, float]]:
    """By type, then zone."""
    history = aws.collect(
        "ec2",
        "describe_spot_price_history",
        "SpotPriceHistory",
        ProductDescriptions=["Linux/UNIX", "Linux/UNIX (Amazon VPC)"],
        StartTime=datetime.fromtimestamp(now, UTC),
        MaxResults=1000,
    )
    prices: dict[str, dict[str, float]] = defaultdict(dict)
    for entry in sorted(history, key=lambda entry: entry["Timestamp"]):
        if (price := float(entry["SpotPrice"])) > 0:
            prices[entry["InstanceType"]][entry["AvailabilityZone"]] = price
    return dict(prices)


def _product_price(text: str) -> dict[str, float]:
    try:
        product = json.loads(text)
        amounts = [
            float(amount)
            for term in product["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
            for amount in dimension["pricePerUnit"].values()  # USD, or CNY in China
        ]
        return {product["product"]["attributes"]["instanceType"]: max(amounts)} if any(amounts) else {}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AwsError("pricing", "get_products", "UnreadablePrice", repr(error), refused=True) from error
