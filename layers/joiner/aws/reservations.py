"""Finding the capacity reservations that a node class selects."""

from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.filters import filters_for
from joiner.model.config.node_class import NodeClass, Reservation, Selector


def resolve(aws: Aws, node_class: NodeClass) -> tuple[Reservation, ...]:
    platform = "Windows" if node_class.is_windows else "Linux/UNIX"
    found = {each["CapacityReservationId"]: each for term in node_class.reservations for each in _describe(aws, term)}
    return tuple(
        Reservation(
            id=reservation_id,
            instance_type=each["InstanceType"],
            zone=each["AvailabilityZone"],
            free=each["AvailableInstanceCount"],
            kind=each.get("ReservationType") or "default",
            interruptible=bool(each.get("Interruptible")),
            ends_at=each["EndDate"].timestamp() if each.get("EndDate") else None,
        )
        for reservation_id, each in sorted(found.items())
        if each["InstancePlatform"] == platform and each.get("Tenancy", "default") == "default"
    )


def _describe(aws: Aws, selector: Selector) -> list[Json]:
    named = {"state": "active", "owner-id": selector.owner, "instance-match-criteria": selector.match_criteria}
    filters = [{"Name": name, "Values": [value]} for name, value in named.items() if value]
    query: Json = {"Filters": filters + filters_for(Selector(tags=selector.tags), "", "")}
    query |= {"CapacityReservationIds": [selector.id]} if selector.id else {"MaxResults": 1000}  # never both
    try:
        return aws.collect("ec2", "describe_capacity_reservations", "CapacityReservations", **query)
    except AwsError as error:
        if error.code.startswith("InvalidCapacityReservationId."):
            return []  # one that has long ended must not stop the class from launching
        raise
