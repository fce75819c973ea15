"""On-demand prices from the Pricing API, and spot prices from EC2."""

import json
from collections import defaultdict
from datetime import UTC, datetime

from botocore.exceptions import UnknownRegionError

from joiner.aws.clients import Aws, AwsError

# The Pricing API has endpoints in only a few regions, and they serve the other regions' prices too.
# This maps the prefix of a commercial region's name to the nearest endpoint.
_PRICING_REGIONS = {"ap": "ap-south-1", "eu": "eu-central-1"}
# The product family and tenancy under which virtual and bare metal instance types are listed.
_PRODUCTS = (("Compute Instance", "Shared"), ("Compute Instance (bare metal)", "Dedicated"))


def pricing_region(aws: Aws) -> str | None:
    """Returns the region in which to call the Pricing API, or None if the partition has none, as in GovCloud.

    Credentials work in one partition only.
    """
    try:
        partition = aws.session.get_partition_for_region(aws.region)
    except UnknownRegionError:  # a region that is newer than botocore
        partition = "aws"
    if partition == "aws":
        return _PRICING_REGIONS.get(aws.region.partition("-")[0], "us-east-1")
    return next(iter(aws.session.get_available_regions("pricing", partition)), None)


def on_demand(aws: Aws) -> dict[str, float]:
    """Returns the hourly on-demand Linux prices in the session's region, by instance type."""
    api_region = pricing_region(aws)
    if api_region is None:
        raise AwsError("pricing", "get_products", "NoEndpoint", f"{aws.region} has no Pricing API", refused=True)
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
        for product_json in aws.collect("pricing", "get_products", "PriceList", api_region, **query):
            prices |= _product_price(product_json)
    return prices


def spot(aws: Aws, now: float) -> dict[str, dict[str, float]]:
    """Returns the current hourly spot prices for Linux, by instance type and then by zone."""
    history = aws.collect(
        "ec2",
        "describe_spot_price_history",
        "SpotPriceHistory",
        ProductDescriptions=["Linux/UNIX", "Linux/UNIX (Amazon VPC)"],
        StartTime=datetime.fromtimestamp(now, UTC),
        MaxResults=1000,
    )
    prices: dict[str, dict[str, float]] = defaultdict(dict)
    for entry in sorted(history, key=lambda entry: entry["Timestamp"]):  # so that the latest price wins
        price = float(entry["SpotPrice"])
        if price > 0:
            prices[entry["InstanceType"]][entry["AvailabilityZone"]] = price
    return dict(prices)


def _product_price(product_json: str) -> dict[str, float]:
    """Returns {instance type: price} for one product of the price list, or {} if the product has no price above 0."""
    try:
        product = json.loads(product_json)
        amounts = [
            float(amount)
            for term in product["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
            for amount in dimension["pricePerUnit"].values()  # USD, or CNY in China
        ]
        if not any(amounts):
            return {}
        return {product["product"]["attributes"]["instanceType"]: max(amounts)}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AwsError("pricing", "get_products", "UnreadablePrice", repr(error), refused=True) from error
