"""Reading and ending EC2 instances."""

from collections.abc import Sequence

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT
from joiner.model.ec2.instances import Instance

_FILTER_VALUES = 200


def find(aws: Aws, cluster: str, instance_id: str) -> Instance | None:
    """None proves nothing about an instance that was launched moments ago."""
    return next(iter(find_all(aws, cluster, [instance_id])), None)


def find_all(aws: Aws, cluster: str, ids: Sequence[str]) -> list[Instance]:
    parts = (ids[start : start + _FILTER_VALUES] for start in range(0, len(ids), _FILTER_VALUES))
    return [instance for part in parts for instance in _describe(aws, cluster, "instance-id", *part)]


def owned(aws: Aws, cluster: str) -> list[Instance]:
    return [instance for instance in _describe(aws, cluster, f"tag:{tags.CLUSTER}", cluster) if instance.ownership]


def terminate(aws: Aws, instance_id: str) -> None:
    """One at a time, as one unknown id fails a whole call. Only the gate may call this."""
    try:
        aws.call("ec2", "terminate_instances", InstanceIds=[instance_id])
    except AwsError as error:
        if error.code != "InvalidInstanceID.NotFound":
            raise


def _describe(aws: Aws, cluster: str, field: str, *values: str) -> list[Instance]:
    filters = [{"Name": field, "Values": list(values)}]
    reservations = aws.collect("ec2", "describe_instances", "Reservations", Filters=filters, MaxResults=1000)
    return [_instance(cluster, each) for reservation in reservations for each in reservation["Instances"]]


def _instance(cluster: str, source: Json) -> Instance:
    # An instance can also fall into an open reservation, which makes it no less on-demand.
    target = source.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget", {})
    reservation = source.get("CapacityReservationId", "") if target.get("CapacityReservationId") else ""
    return Instance(
        id=source["InstanceId"],
        state=source["State"]["Name"],
        instance_type=source["InstanceType"],
        zone=source["Placement"]["AvailabilityZone"],
        capacity_type=RESERVED if reservation else SPOT if source.get("InstanceLifecycle") == "spot" else ON_DEMAND,
        image=source["ImageId"],
        launched_at=source["LaunchTime"].timestamp(),
        ownership=tags.ownership(cluster, source.get("Tags", ())),
        partition=source["Placement"].get("PartitionNumber"),
        subnet=source.get("SubnetId", ""),
        security_groups=tuple(sorted(each["GroupId"] for each in source.get("SecurityGroups", ()))),
        reservation=reservation,
    )
