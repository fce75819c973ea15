"""CreateFleet: building a request, and reading its answer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.catalog import SPOT

# Codes that say nothing is wrong with the request: another offering may do.
SHORTAGES = frozenset(
    {
        *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "Unsupported"),
        *("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "MaxFleetCountExceeded"),
        *("InsufficientFreeAddressesInSubnet", "AuthFailure.ServiceLinkedRoleCreationNotPermitted"),
    }
)


class Override(Struct, frozen=True):
    template: str
    instance_type: str
    zone: str
    subnet: str
    image: str


class Started(Struct, frozen=True):
    instance_id: str
    override: Override


class Refusal(Struct, frozen=True):
    code: str
    message: str
    overrides: tuple[Override, ...]


class Answer(Struct, frozen=True):
    """A call can start some instances and refuse the rest."""

    capacity_type: str
    started: tuple[Started, ...]
    refusals: tuple[Refusal, ...]


def request(
    token: str, overrides: Sequence[Override], capacity_type: str, count: int, own_tags: Mapping[str, str], context: str
) -> Json:
    by_template = defaultdict(list)
    for each in overrides:
        place = {"SubnetId": each.subnet, "AvailabilityZone": each.zone}
        by_template[each.template].append({"InstanceType": each.instance_type, "ImageId": each.image, **place})
    if capacity_type == SPOT:
        strategy = {"SpotOptions": {"AllocationStrategy": "price-capacity-optimized"}}
    else:
        strategy = {"OnDemandOptions": {"AllocationStrategy": "lowest-price"}}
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


def send(aws: Aws, request: Json) -> Answer:
    """Raises where EC2 did not answer. Instances may then exist, so the same request must be sent again."""
    capacity_type = request["TargetCapacitySpecification"]["DefaultTargetCapacityType"]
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
        return Answer(capacity_type, (), (Refusal(error.code, str(error), asked),))
    started = [
        Started(instance_id, _named(asked, entry)[0])
        for entry in response.get("Instances", ())
        for instance_id in entry["InstanceIds"]
    ]
    refusals = [
        Refusal(entry["ErrorCode"], f"{entry['ErrorCode']}: {entry.get('ErrorMessage', '')}", _named(asked, entry))
        for entry in response.get("Errors", ())
    ]
    return Answer(capacity_type, tuple(started), tuple(refusals))


def _named(asked: tuple[Override, ...], entry: Json) -> tuple[Override, ...]:
    """The overrides that an entry of the answer is about. EC2 may name a zone, a subnet, both or neither."""
    named = entry.get("LaunchTemplateAndOverrides", {}).get("Overrides", {})
    instance_type = entry.get("InstanceType") or named.get("InstanceType")
    subnet, zone = named.get("SubnetId"), named.get("AvailabilityZone")
    of_type = tuple(each for each in asked if instance_type in (None, each.instance_type)) or asked
    return tuple(each for each in of_type if (each.subnet == subnet if subnet else each.zone == zone)) or of_type
