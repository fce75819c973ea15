"""EC2's status checks and scheduled events. They cover the whole account, and carry no tags."""

from joiner.aws.clients import Aws, Json
from joiner.model.ec2.instances import InstanceStatus

_EVENTS = ["instance-reboot", "system-reboot", "system-maintenance", "instance-retirement", "instance-stop"]
_OVER = ("[Completed]", "[Canceled]")  # such an event stays listed, and only its description says so


def troubled(aws: Aws) -> dict[str, InstanceStatus]:
    """By instance id. Filters are ANDed, so each needs a call, but an id that has gone would fail a call by ids."""
    wanted = {"instance-status.status": ["impaired"], "system-status.status": ["impaired"], "event.code": _EVENTS}
    found = (
        each
        for name, values in wanted.items()
        for each in aws.collect(
            "ec2",
            "describe_instance_status",
            "InstanceStatuses",
            Filters=[{"Name": name, "Values": values}],
            MaxResults=1000,
        )
    )
    return {each["InstanceId"]: _status(each) for each in found}


def _status(source: Json) -> InstanceStatus:
    checks = [source.get(name, {}) for name in ("InstanceStatus", "SystemStatus")]
    details = (detail for check in checks if check.get("Status") == "impaired" for detail in check.get("Details", ()))
    since = [each["ImpairedSince"].timestamp() for each in details if "ImpairedSince" in each]
    coming = [
        (each["NotBefore"].timestamp(), each["Code"])
        for each in source.get("Events", ())
        if "NotBefore" in each and not each.get("Description", "").startswith(_OVER)
    ]
    due_at, event = min(coming, default=(None, ""))
    return InstanceStatus(min(since, default=None), event, due_at, is_over=bool(source.get("Events")) and not coming)
