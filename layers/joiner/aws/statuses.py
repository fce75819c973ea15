"""Reading EC2's status checks and scheduled events.

The results cover the whole account and carry no tags, so callers must pick out the cluster's instances.
"""

from joiner.aws.clients import Aws, Json
from joiner.model.ec2.instances import InstanceStatus

_EVENT_CODES = ["instance-reboot", "system-reboot", "system-maintenance", "instance-retirement", "instance-stop"]
# EC2 requires all the filters of one call to match, so each of these filters needs a separate call.
_FILTERS = {"instance-status.status": ["impaired"], "system-status.status": ["impaired"], "event.code": _EVENT_CODES}
# A finished event stays listed, and only the start of its description says that it has finished.
_FINISHED_PREFIXES = ("[Completed]", "[Canceled]")


def impaired_or_scheduled(aws: Aws) -> dict[str, InstanceStatus]:
    """Returns the status of every instance that is impaired or has a scheduled event, by instance id.

    Asking for the cluster's instances by id would not do, because one id that no longer exists fails the whole call.
    """
    statuses = {}
    for name, values in _FILTERS.items():
        filters = [{"Name": name, "Values": values}]
        reports = aws.collect("ec2", "describe_instance_status", "InstanceStatuses", Filters=filters, MaxResults=1000)
        for report in reports:
            statuses[report["InstanceId"]] = _status(report)
    return statuses


def _status(report: Json) -> InstanceStatus:
    events = report.get("Events") or ()
    upcoming = [
        (event["NotBefore"].timestamp(), event["Code"])
        for event in events
        if "NotBefore" in event and not event.get("Description", "").startswith(_FINISHED_PREFIXES)
    ]
    due_at, event_code = min(upcoming, default=(None, ""))
    return InstanceStatus(_impaired_since(report), event_code, due_at, are_events_over=bool(events) and not upcoming)


def _impaired_since(report: Json) -> float | None:
    """Returns the time since which the instance check or the system check has been failing, or None."""
    times: list[float] = []
    for check_name in ("InstanceStatus", "SystemStatus"):
        check = report.get(check_name, {})
        if check.get("Status") == "impaired":
            details = check.get("Details", ())
            times += [detail["ImpairedSince"].timestamp() for detail in details if "ImpairedSince" in detail]
    return min(times, default=None)
