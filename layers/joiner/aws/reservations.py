"""Finding the capacity reservations that a node class selects."""

from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.filters import filters_for
from joiner.model.config.node_class import NodeClass, Reservation, Selector


def resolve(aws: Aws, node_class: NodeClass) -> tuple[Reservation, ...]:
    """Returns the active reservations that the node class selects and can use, sorted by id.

    A usable reservation is for the node class's operating system, and has default tenancy.
    """
    platform = "Windows" if node_class.is_windows else "Linux/UNIX"
    by_id = {
        description["CapacityReservationId"]: description
        for selector in node_class.reservations
        for description in _describe(aws, selector)
    }
    return tuple(
        _reservation(description)
        for _, description in sorted(by_id.items())
        if description["InstancePlatform"] == platform and description.get("Tenancy", "default") == "default"
    )


def _reservation(description: Json) -> Reservation:
    return Reservation(
        id=description["CapacityReservationId"],
        instance_type=description["InstanceType"],
        zone=description["AvailabilityZone"],
        free=description["AvailableInstanceCount"],
        kind=description.get("ReservationType") or "default",
        interruptible=bool(description.get("Interruptible")),
        ends_at=description["EndDate"].timestamp() if description.get("EndDate") else None,
    )


def _describe(aws: Aws, selector: Selector) -> list[Json]:
    """Returns EC2's descriptions of the active reservations that a selector term matches."""
    conditions = {"state": "active", "owner-id": selector.owner, "instance-match-criteria": selector.match_criteria}
    filters = [{"Name": name, "Values": [value]} for name, value in conditions.items() if value]
    filters += filters_for(Selector(tags=selector.tags), id_field="", name_field="")
    query: Json = {"Filters": filters}
    # EC2 does not take ids and MaxResults together.
    if selector.id:
        query["CapacityReservationIds"] = [selector.id]
    else:
        query["MaxResults"] = 1000
    try:
        return aws.collect("ec2", "describe_capacity_reservations", "CapacityReservations", **query)
    except AwsError as error:
        if error.code.startswith("InvalidCapacityReservationId."):
            return []  # a reservation that ended long ago must not stop the node class from launching
        raise
