"""CreateFleet: building a request, and reading its answer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.config.node_class import CAPACITY_BLOCK, Reservation
from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.ec2.create_fleet import FleetError, FleetResponse, LaunchedInstance, Override

INTERRUPTIBLE = "interruptible-capacity-reservation"


def request(
    token: str,
    overrides: Sequence[Override],
    market: str | Reservation,
    count: int,
    own_tags: Mapping[str, str],
    context: str,
    is_ranked: bool = False,
) -> Json:
    """`market` is a capacity type, or the reservation that the overrides' templates target.

    `is_ranked` says that EC2 is to go by their order, as its own prices are not the ones that count.
    """
    by_template = defaultdict(list)
    for rank, each in enumerate(overrides):
        place: Json = {"SubnetId": each.subnet, "AvailabilityZone": each.zone}
        place |= {"Priority": float(rank)} if is_ranked else {}
        by_template[each.template].append({"InstanceType": each.instance_type, "ImageId": each.image, **place})
    capacity_type, strategy = _purchase(market, is_ranked)
    return {
        "Type": "instant",
        "ClientToken": token,
        "LaunchTemplateConfigs": [
            {"LaunchTemplateSpecification": {"LaunchTemplateName": name, "Version": "1"}, "Overrides": options}
            for name, options in by_template.items()
        ],
        "TargetCapacitySpecification": {"TotalTargetCapacity": count, "DefaultTargetCapacityType": capacity_type},
        "TagSpecifications": tags.specifications({**own_tags, tags.LAUNCH: token}, "fleet", "instance", "volume"),
        **strategy,
        **({"Context": context} if context else {}),
    }


def send(aws: Aws, request: Json) -> FleetResponse:
    """Raises where EC2 did not answer. Instances may then exist, so the same request must be sent again."""
    asked = tuple(
        Override(
            config["LaunchTemplateSpecification"]["LaunchTemplateName"],
            *(each[field] for field in ("InstanceType", "AvailabilityZone", "SubnetId", "ImageId")),
        )
        for config in request["LaunchTemplateConfigs"]
        for each in config["Overrides"]
    )
    try:
        response = aws.call("ec2", "create_fleet", **request)
    except AwsError as error:
        if not error.refused:
            raise
        return FleetResponse(asked, (), (FleetError(error.code, str(error), asked),))
    started = [
        LaunchedInstance(instance_id, _named(asked, entry)[0])
        for entry in response.get("Instances", ())
        for instance_id in entry["InstanceIds"]
    ]
    refusals = [
        FleetError(entry["ErrorCode"], f"{entry['ErrorCode']}: {entry.get('ErrorMessage', '')}", _named(asked, entry))
        for entry in response.get("Errors", ())
    ]
    return FleetResponse(asked, tuple(started), tuple(refusals))


def capacity_type_of(request: Json) -> str:
    return str(request["TargetCapacitySpecification"]["DefaultTargetCapacityType"])


def _purchase(market: str | Reservation, is_ranked: bool) -> tuple[str, Json]:
    if market == SPOT:
        strategy = "capacity-optimized-prioritized" if is_ranked else "price-capacity-optimized"
        return SPOT, {"SpotOptions": {"AllocationStrategy": strategy}}
    if isinstance(market, Reservation) and market.kind == CAPACITY_BLOCK:
        return CAPACITY_BLOCK, {}
    if isinstance(market, Reservation) and market.interruptible:
        return "reserved-capacity", {"ReservedCapacityOptions": {"ReservationTypes": [INTERRUPTIBLE]}}
    return ON_DEMAND, {"OnDemandOptions": {"AllocationStrategy": "prioritized" if is_ranked else "lowest-price"}}


def _named(asked: tuple[Override, ...], entry: Json) -> tuple[Override, ...]:
    """The overrides that an entry of the answer is about. EC2 may name a zone, a subnet, both or neither."""
    named = entry.get("LaunchTemplateAndOverrides", {}).get("Overrides", {})
    instance_type = entry.get("InstanceType") or named.get("InstanceType")
    subnet, zone = named.get("SubnetId"), named.get("AvailabilityZone")
    of_type = tuple(each for each in asked if instance_type in (None, each.instance_type)) or asked
    return tuple(each for each in of_type if (each.subnet == subnet if subnet else each.zone == zone)) or of_type
