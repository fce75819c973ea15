"""Reading a cluster's zonal shifts from Application Recovery Controller."""

from joiner.aws.clients import Aws, AwsError


def shifted_zones(aws: Aws, cluster_arn: str) -> tuple[str, ...]:
    """Returns the ids of the zones that a zonal shift or an autoshift has moved the cluster's traffic away from."""
    try:
        resource = aws.call("arc-zonal-shift", "get_managed_resource", resourceIdentifier=cluster_arn)
    except AwsError as error:
        if error.code != "ResourceNotFoundException":
            raise
        return ()  # the cluster has zonal shift turned off
    shifts = (*resource.get("zonalShifts", ()), *resource.get("autoshifts", ()))
    return tuple(sorted({shift["awayFrom"] for shift in shifts if shift["appliedStatus"] == "APPLIED"}))
