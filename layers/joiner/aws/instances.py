"""Describing, starting, stopping and terminating EC2 instances."""

from collections.abc import Sequence

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT
from joiner.model.ec2.instances import Instance, StateReason

_MAX_FILTER_VALUES = 200  # the most that EC2 takes in one call
_MAX_MESSAGE_LENGTH = 300


def find(aws: Aws, cluster: str, instance_id: str) -> Instance | None:
    """Returns the instance with this id, or None if EC2 does not list it.

    EC2 is eventually consistent, so None proves nothing about an instance that was launched moments ago.
    """
    instances = find_all(aws, cluster, [instance_id])
    return instances[0] if instances else None


def find_all(aws: Aws, cluster: str, ids: Sequence[str]) -> list[Instance]:
    """Returns the instances that EC2 lists for these ids. An instance has `ownership` only if `cluster` owns it."""
    instances = []
    for start in range(0, len(ids), _MAX_FILTER_VALUES):
        instances += _describe(aws, cluster, "instance-id", ids[start : start + _MAX_FILTER_VALUES])
    return instances


def owned(aws: Aws, cluster: str) -> list[Instance]:
    """Returns the instances, in any state, that have Joiner's ownership tags for the cluster."""
    tagged = _describe(aws, cluster, f"tag:{tags.CLUSTER}", [cluster])
    return [instance for instance in tagged if instance.ownership]


def start(aws: Aws, instance_id: str) -> None:
    aws.call("ec2", "start_instances", InstanceIds=[instance_id])


def stop(aws: Aws, instance_id: str) -> None:
    aws.call("ec2", "stop_instances", InstanceIds=[instance_id])


def terminate(aws: Aws, instance_id: str) -> None:
    """Terminates an instance, if it still exists. Workflows must go through the termination checks instead.

    Each call names a single instance, because one unknown id would fail a whole batch.
    """
    try:
        aws.call("ec2", "terminate_instances", InstanceIds=[instance_id])
    except AwsError as error:
        if error.code != "InvalidInstanceID.NotFound":
            raise


def _describe(aws: Aws, cluster: str, filter_name: str, values: Sequence[str]) -> list[Instance]:
    filters = [{"Name": filter_name, "Values": list(values)}]
    # These "Reservations" only group the instances by launch request. They are not capacity reservations.
    groups = aws.collect("ec2", "describe_instances", "Reservations", Filters=filters, MaxResults=1000)
    return [_instance(cluster, description) for group in groups for description in group["Instances"]]


def _instance(cluster: str, description: Json) -> Instance:
    reservation = _targeted_reservation(description)
    if reservation:
        capacity_type = RESERVED
    elif description.get("InstanceLifecycle") == "spot":
        capacity_type = SPOT
    else:
        capacity_type = ON_DEMAND
    state_reason = description.get("StateReason", {})
    return Instance(
        id=description["InstanceId"],
        state=description["State"]["Name"],
        instance_type=description["InstanceType"],
        zone=description["Placement"]["AvailabilityZone"],
        capacity_type=capacity_type,
        image=description["ImageId"],
        launched_at=description["LaunchTime"].timestamp(),
        ownership=tags.ownership(cluster, description.get("Tags", ())),
        partition=description["Placement"].get("PartitionNumber"),
        subnet=description.get("SubnetId", ""),
        security_groups=tuple(sorted(group["GroupId"] for group in description.get("SecurityGroups", ()))),
        reservation=reservation,
        state_reason=StateReason(state_reason.get("Code", ""), state_reason.get("Message", "")[:_MAX_MESSAGE_LENGTH]),
    )


def _targeted_reservation(description: Json) -> str:
    """Returns the id of the capacity reservation that the instance was launched into and still runs in, or "".

    EC2 can also match an instance to an open reservation that the launch did not target. Such an instance still counts
    as on-demand.
    """
    target = description.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget", {})
    if not target.get("CapacityReservationId"):
        return ""
    reservation_id: str = description.get("CapacityReservationId", "")
    return reservation_id
