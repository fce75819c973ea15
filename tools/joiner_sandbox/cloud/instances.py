"""What EC2 says about instances: late for new ones, and with the status checks and reservations that moto lacks."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from joiner.aws.clients import Json
from joiner_sandbox.cloud.fleets import Fleets
from joiner_sandbox.cloud.server import page_of


class Instances:
    def __init__(self, ec2: Any, fleets: Fleets, now: Callable[[], float]) -> None:
        self._ec2, self._fleets, self._now = ec2, fleets, now
        self._statuses: dict[str, Json] = {}
        self.hidden_seconds = 0.0  # for which a new instance is missing from DescribeInstances
        self.forgotten: set[str] = set()  # as an instance is, about an hour after it has ended

    def describe_instances(self, request: Json) -> Json:
        filters = {each["Name"]: each["Values"] for each in request.get("Filters", ())}
        filters |= {"instance-id": request["InstanceIds"]} if request.get("InstanceIds") else {}
        found = (each for group in self._ec2.describe_instances(filters=filters) for each in group.instances)
        listed = [{"Instances": [self._described(each)]} for each in found if self._is_visible(each.id)]
        return page_of(listed, "Reservations", {"MaxResults": 1000} | request)

    def describe_instance_status(self, request: Json) -> Json:
        fields = {
            "instance-status.status": "InstanceStatus",
            "system-status.status": "SystemStatus",
            "event.code": "Events",
        }
        wanted = [fields[each["Name"]] for each in request.get("Filters", ())]
        running = (name for name in self._statuses if self._fleets.machines[name].ended_at is None)
        found = [
            self._statuses[name] | {"InstanceId": name}
            for name in running
            if self._statuses[name].keys() >= set(wanted)
        ]
        return page_of(found, "InstanceStatuses", request)

    def impair(self, instance_id: str, check: str = "SystemStatus") -> None:
        details = [{"Name": "reachability", "Status": "failed", "ImpairedSince": _moment(self._now())}]
        self._statuses.setdefault(instance_id, {})[check] = {"Status": "impaired", "Details": details}

    def schedule(self, instance_id: str, code: str, due_at: float, description: str = "Maintenance") -> None:
        event = {"Code": code, "NotBefore": _moment(due_at), "Description": description}
        self._statuses.setdefault(instance_id, {})["Events"] = [event]

    def _is_visible(self, instance_id: str) -> bool:
        machine = self._fleets.machines.get(instance_id)
        is_new = machine is not None and self._now() < machine.launched_at + self.hidden_seconds
        return not is_new and instance_id not in self.forgotten

    def _described(self, instance: Any) -> Json:
        machine = self._fleets.machines.get(instance.id)
        partition = getattr(instance.placement, "partition_number", None)
        described = {
            "InstanceId": instance.id,
            "InstanceType": instance.instance_type,
            "ImageId": instance.image_id,
            "State": {"Code": instance.state_code, "Name": instance.state},
            "LaunchTime": _moment(machine.launched_at) if machine else instance.launch_time,
            "Placement": {
                "AvailabilityZone": machine.zone if machine else instance.placement.availability_zone,
                "PartitionNumber": partition,
            },
            "StateReason": machine and machine.state_reason,
            "PrivateDnsName": machine and machine.hostname,
            "SubnetId": instance.subnet_id,
            "SecurityGroups": [{"GroupId": each.id, "GroupName": each.name} for each in instance.security_groups],
            "InstanceLifecycle": "spot" if machine and machine.capacity_type == "spot" else None,
            "Tags": [{"Key": each["key"], "Value": each["value"]} for each in instance.get_tags()],
        }
        if machine and machine.reservation:
            target = {"CapacityReservationId": machine.reservation}
            described["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
            described |= target if self._fleets.reservations.is_active(machine.reservation) else {}
        return described


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
