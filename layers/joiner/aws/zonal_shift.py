"""The zones that Application Recovery Controller has shifted a cluster's traffic away from."""

from joiner.aws.clients import Aws, AwsError


def shifted_zones(aws: Aws, cluster_arn: str) -> tuple[str, ...]:
    """By id. A cluster that has zonal shift turned off is no managed resource."""
    try:
        found = aws.call("arc-zonal-shift", "get_managed_resource", resourceIdentifier=cluster_arn)
    except AwsError as error:
        if error.code != "ResourceNotFoundException":
            raise
        return ()
    shifts = (*found.get("zonalShifts", ()), *found.get("autoshifts", ()))
    return tuple(sorted({each["awayFrom"] for each in shifts if each["appliedStatus"] == "APPLIED"}))
