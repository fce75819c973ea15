"""EC2's CreateFleet: building a request, sending the request and reading the response."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.config.node_class import CAPACITY_BLOCK, Reservation
from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.ec2.create_fleet import FleetError, FleetResponse, LaunchedInstance, Override

# EC2's name for an interruptible reservation, both as a fleet's reservation type and as a template's market type.
INTERRUPTIBLE = "interruptible-capacity-reservation"
# A request is stored in one item before it is sent. This is 60 instance types in each of 16 zones, and more.
MAX_OVERRIDES = 1000
_OPTIONS_BY_CAPACITY_TYPE = {SPOT: "SpotOptions", ON_DEMAND: "OnDemandOptions"}


def build_request(
    token: str,
    overrides: Sequence[Override],
    capacity: str | Reservation,
    count: int,
    resource_tags: Mapping[str, str],
    context: str,
    is_ranked: bool = False,
    is_atomic: bool = False,
) -> Json:
    """Returns the parameters of an instant fleet of `count` instances.

    `token` makes the request idempotent, and becomes the instances' launch tag. `capacity` is a capacity type, or the
    reservation that the overrides' launch templates target. With `is_ranked`, EC2 prefers the overrides in the given
    order, which is for when Joiner's effective prices differ from EC2's prices. Only the first MAX_OVERRIDES
    overrides are offered. With `is_atomic`, EC2 launches all the instances or none, where it has an option for that.
    """
    overrides_by_template = defaultdict(list)
    for rank, override in enumerate(overrides[:MAX_OVERRIDES]):
        entry: Json = {
            "InstanceType": override.instance_type,
            "ImageId": override.image,
            "SubnetId": override.subnet,
            "AvailabilityZone": override.zone,
        }
        if is_ranked:
            entry["Priority"] = float(rank)
        overrides_by_template[override.template].append(entry)
    capacity_type, options = _capacity_type_and_options(capacity, is_ranked)
    if is_atomic and count > 1 and capacity_type in _OPTIONS_BY_CAPACITY_TYPE:
        # EC2 takes a minimum only for a fleet in one zone, or of one instance type.
        is_one_zone = len({override.zone for override in overrides}) == 1
        scope = "SingleAvailabilityZone" if is_one_zone else "SingleInstanceType"
        options[_OPTIONS_BY_CAPACITY_TYPE[capacity_type]] |= {"MinTargetCapacity": count, scope: True}
    parameters = {
        "Type": "instant",
        "ClientToken": token,
        "LaunchTemplateConfigs": [
            # Joiner never edits a launch template, so version 1 is the only version.
            {"LaunchTemplateSpecification": {"LaunchTemplateName": name, "Version": "1"}, "Overrides": entries}
            for name, entries in overrides_by_template.items()
        ],
        "TargetCapacitySpecification": {"TotalTargetCapacity": count, "DefaultTargetCapacityType": capacity_type},
        "TagSpecifications": tags.specifications({**resource_tags, tags.LAUNCH: token}, "fleet", "instance", "volume"),
        **options,
    }
    if context:
        parameters["Context"] = context
    return parameters


def send(aws: Aws, request: Json) -> FleetResponse:
    """Calls CreateFleet, and returns the instances that it launched and the errors that it reported.

    A refusal of the whole call is returned as an error for all overrides. AwsError is raised only if EC2 gave no final
    answer. Instances may then exist, so the same request must be sent again.
    """
    requested = _requested_overrides(request)
    try:
        response = aws.call("ec2", "create_fleet", **request)
    except AwsError as error:
        if not error.refused:
            raise
        return FleetResponse(requested, (), (FleetError(error.code, str(error), requested),))
    launched = tuple(
        LaunchedInstance(instance_id, _matching_overrides(requested, entry)[0])
        for entry in response.get("Instances", ())
        for instance_id in entry["InstanceIds"]
    )
    errors = tuple(_fleet_error(requested, entry) for entry in response.get("Errors", ()))
    return FleetResponse(requested, launched, errors)


def capacity_type_of(request: Json) -> str:
    """Returns the capacity type that a CreateFleet request asks for, in EC2's spelling."""
    return str(request["TargetCapacitySpecification"]["DefaultTargetCapacityType"])


def has_minimum(request: Json) -> bool:
    """Whether a CreateFleet request asks for all of its instances or none."""
    return any("MinTargetCapacity" in request.get(name, ()) for name in _OPTIONS_BY_CAPACITY_TYPE.values())


def _capacity_type_and_options(capacity: str | Reservation, is_ranked: bool) -> tuple[str, Json]:
    """Returns the fleet's DefaultTargetCapacityType, and the request parameters that go with that type."""
    if capacity == SPOT:
        strategy = "capacity-optimized-prioritized" if is_ranked else "price-capacity-optimized"
        return SPOT, {"SpotOptions": {"AllocationStrategy": strategy}}
    if isinstance(capacity, Reservation):
        if capacity.kind == CAPACITY_BLOCK:
            return CAPACITY_BLOCK, {}
        if capacity.interruptible:
            return "reserved-capacity", {"ReservedCapacityOptions": {"ReservationTypes": [INTERRUPTIBLE]}}
    # An ordinary reservation is filled by an on-demand fleet whose launch template targets the reservation.
    strategy = "prioritized" if is_ranked else "lowest-price"
    return ON_DEMAND, {"OnDemandOptions": {"AllocationStrategy": strategy}}


def _requested_overrides(request: Json) -> tuple[Override, ...]:
    return tuple(
        Override(
            template=config["LaunchTemplateSpecification"]["LaunchTemplateName"],
            instance_type=entry["InstanceType"],
            zone=entry["AvailabilityZone"],
            subnet=entry["SubnetId"],
            image=entry["ImageId"],
        )
        for config in request["LaunchTemplateConfigs"]
        for entry in config["Overrides"]
    )


def _fleet_error(requested: tuple[Override, ...], entry: Json) -> FleetError:
    code = entry["ErrorCode"]
    return FleetError(code, f"{code}: {entry.get('ErrorMessage', '')}", _matching_overrides(requested, entry))


def _matching_overrides(requested: tuple[Override, ...], entry: Json) -> tuple[Override, ...]:
    """Returns the requested overrides that an entry of the response's Instances or Errors is about.

    EC2 may name a zone, a subnet, both or neither. A detail that is missing, or that matches no override, is ignored.
    """
    reported = entry.get("LaunchTemplateAndOverrides", {}).get("Overrides", {})
    instance_type = entry.get("InstanceType") or reported.get("InstanceType")
    same_type = tuple(override for override in requested if override.instance_type == instance_type) or requested
    if subnet := reported.get("SubnetId"):
        same_place = tuple(override for override in same_type if override.subnet == subnet)
    else:
        same_place = tuple(override for override in same_type if override.zone == reported.get("AvailabilityZone"))
    return same_place or same_type
