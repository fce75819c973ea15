"""Capacity reservations, which moto lacks."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from moto.ec2.exceptions import EC2ClientError

from joiner.aws.clients import Json
from joiner_sandbox.cloud.server import page_of
from joiner_sandbox.environment import ACCOUNT


class Reservations:
    def __init__(self, in_use: Callable[[str], int]) -> None:
        self._in_use = in_use
        self.by_id: dict[str, Json] = {}

    def create_capacity_reservation(self, request: Json) -> Json:
        tags = [tag for each in request.get("TagSpecifications", ()) for tag in each["Tags"]]
        name = f"cr-{len(self.by_id) + 1:017x}"
        self.by_id[name] = {
            "CapacityReservationId": name,
            "OwnerId": ACCOUNT,
            "State": "active",
            "TotalInstanceCount": int(request["InstanceCount"]),
            "InstanceMatchCriteria": request.get("InstanceMatchCriteria", "open"),
            "Tenancy": request.get("Tenancy", "default"),
            "Tags": tags,
            **{field: request[field] for field in ("InstanceType", "InstancePlatform", "AvailabilityZone")},
        }
        return {"CapacityReservation": self.by_id[name]}

    def cancel_capacity_reservation(self, request: Json) -> Json:
        self._named(request["CapacityReservationId"])["State"] = "cancelled"
        return {"Return": True}

    def describe_capacity_reservations(self, request: Json) -> Json:
        if request.get("CapacityReservationIds") and "MaxResults" in request:
            raise EC2ClientError("InvalidParameterCombination", "MaxResults cannot be used with ids.")
        named = map(self._named, request.get("CapacityReservationIds") or self.by_id)
        found = [
            each | {"AvailableInstanceCount": self.free(each["CapacityReservationId"])}
            for each in named
            if all(_matches(each, wanted["Name"], wanted["Values"]) for wanted in request.get("Filters", ()))
        ]
        return page_of(found, "CapacityReservations", request)

    def is_active(self, name: str) -> bool:
        return bool(self.by_id[name]["State"] == "active")

    def free(self, name: str) -> int:
        return max(int(self.by_id[name]["TotalInstanceCount"]) - self._in_use(name), 0) * self.is_active(name)

    def open_for(self, instance_type: str, zone: str) -> str:
        """The id of an open reservation that has a free slot for such an instance, or ""."""
        for name, each in self.by_id.items():
            terms = (each["InstanceMatchCriteria"], each["InstanceType"], each["AvailabilityZone"])
            if terms == ("open", instance_type, zone) and self.free(name):
                return name
        return ""

    def capacity_type(self, name: str) -> str:
        """The DefaultTargetCapacityType that a launch into the reservation must have."""
        if self.by_id[name].get("ReservationType") == "capacity-block":
            return "capacity-block"
        return "reserved-capacity" if self.by_id[name].get("Interruptible") else "on-demand"

    def _named(self, name: str) -> Json:
        if name not in self.by_id:
            raise EC2ClientError("InvalidCapacityReservationId.NotFound", f"{name} does not exist.")
        return self.by_id[name]


def _matches(reservation: Json, name: str, patterns: list[str]) -> bool:
    fields = {"state": "State", "owner-id": "OwnerId", "instance-match-criteria": "InstanceMatchCriteria"}
    own = {f"tag:{tag['Key']}": [tag["Value"]] for tag in reservation["Tags"]}
    own |= {"tag-key": [tag["Key"] for tag in reservation["Tags"]]}
    own |= {key: [reservation[field]] for key, field in fields.items()}
    return any(fnmatchcase(value, pattern) for value in own.get(name, ()) for pattern in patterns)
