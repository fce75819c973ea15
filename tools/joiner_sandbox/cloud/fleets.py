"""CreateFleet as AWS documents it: tokens, validation, a choice by price, shortages and grouped answers."""

import base64
import copy
import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from moto.core.types import Base64EncodedString
from moto.ec2.exceptions import EC2ClientError

from joiner.aws.clients import Json
from joiner_sandbox.cloud.catalog import MockCatalog
from joiner_sandbox.cloud.images import Images, MachineImage
from joiner_sandbox.cloud.reservations import Reservations

_MAX_USER_DATA = 16 * 1024
_NO_CAPACITY = "InsufficientInstanceCapacity"
_SINGLE_SETTINGS = ("SingleInstanceType", "SingleAvailabilityZone")
_WOULD_SUCCEED = "Request would have succeeded, but DryRun flag is set."

Option = tuple[Json, Json]  # a launch template's specification, and one of its overrides


@dataclass
class Machine:
    """What an instance knows about itself."""

    instance_id: str
    hostname: str
    zone: str
    zone_id: str
    capacity_type: str
    price: float
    description: Json  # of its instance type
    image_id: str
    image: MachineImage
    template: Json
    user_data: bytes
    launched_at: float
    token: str
    reservation: str = ""
    ended_at: float | None = None
    state_reason: Json | None = None  # why it ended, as DescribeInstances gives it
    is_stopped: bool = False
    started_at: float | None = None  # when it was last started after a stop


class Fleets:
    def __init__(self, ec2: Any, catalog: MockCatalog, images: Images, now: Callable[[], float]) -> None:
        self._ec2, self._catalog, self._images, self._now = ec2, catalog, images, now
        self._answers: dict[str, tuple[Json, Json]] = {}
        self.machines: dict[str, Machine] = {}
        self.requests: list[Json] = []
        # Given a type, zone and capacity type, says whether EC2 has none left.
        self.sold_out: Callable[[str, str, str], bool] = lambda *_: False
        # Given a type and zone, says how many EC2 has in all, if it has few.
        self.stock: Callable[[str, str], int | None] = lambda *_: None
        self.picks_most_expensive = False
        self.denied_actions: set[str] = set()  # as by a service control policy: ec2:RunInstances, for instance
        self.vcpu_quotas: dict[str, int] = {}  # by capacity type
        self.full_subnets: set[str] = set()  # which DescribeSubnets has not caught up with
        self.refusal: Callable[[Json], str | None] = lambda _: None  # given an override, any other code to list for it
        self.reservations = Reservations(lambda name: sum(each.reservation == name for each in self._running()))

    def create_fleet(self, request: Json) -> Json:
        token = request["ClientToken"]
        self._authorize("ec2:CreateFleet")  # a denial of the fleet's own calls shows only in a real answer
        if request.get("DryRun"):
            raise EC2ClientError("DryRunOperation", _WOULD_SUCCEED)
        if token not in self._answers:
            self._answers[token] = copy.deepcopy(request), self._launch(request)
            self.requests.append(self._answers[token][0])
        first, answer = self._answers[token]
        if first != request:
            raise EC2ClientError("IdempotentParameterMismatch", "The client token was used with other parameters.")
        return answer

    def dry_run_instances(self, request: Json) -> NoReturn:
        """Answers RunInstances with DryRun set, for a request that names a launch template."""
        data = self._template(request["LaunchTemplate"])
        interfaces = request.get("NetworkInterfaces") or data.get("NetworkInterfaces", ())
        if interfaces and "SubnetId" in request:
            raise EC2ClientError("InvalidParameterCombination", "Give the subnet in the network interfaces.")
        if not (request.get("SubnetId") or any("SubnetId" in interface for interface in interfaces)):
            raise EC2ClientError("VPCIdNotSpecified", "No default VPC for this user.")
        _validate_tags(data, is_spot=request.get("InstanceMarketOptions", {}).get("MarketType") == "spot")
        self._authorize(*_instance_actions(data))
        raise EC2ClientError("DryRunOperation", _WOULD_SUCCEED)

    def _authorize(self, *actions: str) -> None:
        for action in sorted(self.denied_actions.intersection(actions)):
            raise EC2ClientError("UnauthorizedOperation", f"You are not authorized to perform: {action}")

    def _launch(self, request: Json) -> Json:
        target = request["TargetCapacitySpecification"]
        capacity_type, wanted = target["DefaultTargetCapacityType"], int(target["TotalTargetCapacity"])
        options = [
            (config["LaunchTemplateSpecification"], each)
            for config in request["LaunchTemplateConfigs"]
            for each in config["Overrides"]
        ]
        self._validate(request, options, capacity_type)
        options.sort(
            key=lambda option: self._catalog.price(*self._where(option[1]), capacity_type),
            reverse=self.picks_most_expensive,
        )
        settings = request.get("SpotOptions") or request.get("OnDemandOptions") or {}
        if settings.get("AllocationStrategy", "").endswith("prioritized") and not self.picks_most_expensive:
            options.sort(key=lambda option: float(option[1].get("Priority", "inf")))
        answer: Json = {"FleetId": f"fleet-{uuid.uuid4()}", "Instances": [], "Errors": []}
        if "MinTargetCapacity" in settings:
            meeting = self._meeting_minimum(options, settings, capacity_type)
            if not meeting:
                answer["Errors"] = [self._below_minimum(*option, capacity_type) for option in options]
            options = meeting
        for template, override in options:
            entry = _entry(template, override, capacity_type)
            data = self._template(template)
            room, code = self._room(template, override, capacity_type)
            if room:
                ids = self._run(request, data, override, capacity_type, min(room, wanted))
                answer["Instances"].append(entry | {"InstanceIds": ids, "InstanceType": override["InstanceType"]})
            if room < wanted:
                answer["Errors"].append(entry | {"ErrorCode": code, "ErrorMessage": "Not launched."})
            if not (wanted := max(wanted - room, 0)):
                break
        return answer

    def _meeting_minimum(self, options: list[Option], settings: Json, capacity_type: str) -> list[Option]:
        """The options of the first zone or instance type that has MinTargetCapacity instances, or none."""
        is_single = [str(settings.get(name)).lower() == "true" for name in _SINGLE_SETTINGS]
        if not any(is_single):
            raise EC2ClientError("InvalidParameterValue", "MinTargetCapacity needs a single zone or instance type.")
        by_scope = defaultdict(list)
        for option in options:
            by_scope[tuple(itertools.compress(self._where(option[1]), is_single))].append(option)
        for own in by_scope.values():
            rooms = [self._room(*option, capacity_type) for option in own]
            # Each offering has a stock of its own, but they share the quota and the subnet.
            shared = max((room for room, code in rooms if code != _NO_CAPACITY), default=0)
            if shared + sum(room for room, code in rooms if code == _NO_CAPACITY) >= int(settings["MinTargetCapacity"]):
                return own
        return []

    def _below_minimum(self, template: Json, override: Json, capacity_type: str) -> Json:
        room, code = self._room(template, override, capacity_type)
        error = {"ErrorCode": "UnfulfillableCapacity" if room else code, "ErrorMessage": "Below MinTargetCapacity."}
        return _entry(template, override, capacity_type) | error

    def _room(self, template: Json, override: Json, capacity_type: str) -> tuple[int, str]:
        """How many instances the override can start, and the error code for any more."""
        return min(self._bounds(self._template(template), override, capacity_type), key=lambda bound: bound[0])

    def _bounds(self, template: Json, override: Json, capacity_type: str) -> Iterator[tuple[int, str]]:
        """How many instances each limit would let the override start, and its error code."""
        subnet = self._ec2.get_subnet(override["SubnetId"])
        if self.denied_actions.intersection(_instance_actions(template)):
            yield 0, "UnauthorizedOperation"
        if code := self.refusal(override):
            yield 0, code
        if name := _reservation(template):
            yield self.reservations.free(name), "ReservationCapacityExceeded"
        elif self.sold_out(*self._where(override), capacity_type):
            yield 0, _NO_CAPACITY
        elif (stock := self.stock(*self._where(override))) is not None:
            running = [(each.description["InstanceType"], each.zone) for each in self._running()]
            yield max(stock - running.count(self._where(override)), 0), _NO_CAPACITY
        if capacity_type in self.vcpu_quotas:
            used = sum(_vcpus(each.description) for each in self._running() if each.capacity_type == capacity_type)
            left = (self.vcpu_quotas[capacity_type] - used) // _vcpus(
                self._catalog.descriptions[override["InstanceType"]]
            )
            yield max(left, 0), "MaxSpotInstanceCountExceeded" if capacity_type == "spot" else "VcpuLimitExceeded"
        free = 0 if subnet.id in self.full_subnets else subnet.available_ip_address_count
        yield free, "InsufficientFreeAddressesInSubnet"

    def _open_reservation(self, template: Json, override: Json, capacity_type: str) -> str:
        """The open reservation that an on-demand instance falls into, unless its template declines."""
        preference = template.get("CapacityReservationSpecification", {}).get("CapacityReservationPreference", "open")
        return (
            self.reservations.open_for(*self._where(override))
            if (capacity_type, preference) == ("on-demand", "open")
            else ""
        )

    def _running(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.ended_at is None and not machine.is_stopped]

    def _where(self, override: Json) -> tuple[str, str]:
        return override["InstanceType"], self._ec2.get_subnet(override["SubnetId"]).availability_zone

    def _template(self, specification: Json) -> Json:
        name = specification["LaunchTemplateName"]
        if name not in self._ec2.launch_template_name_to_ids:
            raise EC2ClientError(
                "InvalidLaunchTemplateName.NotFoundException", f"Launch template {name} does not exist."
            )
        return dict(self._ec2.get_launch_template_by_name(name).get_version(specification["Version"]).data)

    def _validate(self, request: Json, options: list[Option], capacity_type: str) -> None:
        subnets = defaultdict(set)
        for template, override in options:
            data, (instance_type, zone) = self._template(template), self._where(override)
            subnets[zone].add(override["SubnetId"])
            image, kind = self._images.by_id.get(override["ImageId"]), self._catalog.descriptions.get(instance_type)
            if image is None:
                raise EC2ClientError("InvalidAMIID.NotFound", f"The image id {override['ImageId']} does not exist.")
            if kind is None or image.arch not in kind["ProcessorInfo"]["SupportedArchitectures"]:
                raise EC2ClientError(
                    "InvalidParameterValue", f"The image does not suit the instance type {instance_type}."
                )
            if len(_user_data(data)) > _MAX_USER_DATA:
                raise EC2ClientError("InvalidUserData.Malformed", "User data is limited to 16384 bytes.")
            reserved_as = self.reservations.capacity_type(name) if (name := _reservation(data)) else None
            if capacity_type not in ([reserved_as] if reserved_as else ["spot", "on-demand"]):
                raise EC2ClientError("InvalidParameterCombination", "The capacity type does not suit the template.")
            _validate_tags(data, is_spot=capacity_type == "spot")
        has_duplicates = len({self._where(override) for _, override in options}) < len(options)
        if (
            has_duplicates
            or any(len(ids) > 1 for ids in subnets.values())
            or len(request["LaunchTemplateConfigs"]) > 50
        ):
            raise EC2ClientError("InvalidFleetConfig", "Duplicate overrides, or too many subnets or templates.")

    def _run(self, request: Json, template: Json, override: Json, capacity_type: str, count: int) -> list[str]:
        instance_type, zone = self._where(override)
        tags = {
            each["ResourceType"]: {tag["Key"]: tag["Value"] for tag in each["Tags"]}
            for each in request["TagSpecifications"]
        }
        user_data = _user_data(template)
        reservation = self._ec2.run_instances(
            override["ImageId"],
            count,
            Base64EncodedString(base64.b64encode(user_data).decode()),
            [],
            security_group_ids=template.get("SecurityGroupIds") or template["NetworkInterfaces"][0]["Groups"],
            instance_type=instance_type,
            is_instance_type_default=True,  # skips a slow check against moto's own offerings
            region_name=self._ec2.region_name,
            subnet_id=override["SubnetId"],
            lifecycle="spot" if capacity_type == "spot" else None,
            tags=tags,
        )
        for instance in reservation.instances:
            if "GroupId" in (placement := template.get("Placement", {})):
                instance.placement.partition_number = placement.get("PartitionNumber") or len(self.machines) % 7 + 1
            self.machines[instance.id] = Machine(
                instance_id=instance.id,
                hostname=instance.private_dns_name,
                zone=zone,
                zone_id=self._ec2.get_subnet(override["SubnetId"]).availability_zone_id,
                capacity_type=capacity_type,
                price=self._catalog.price(instance_type, zone, capacity_type),
                description=self._catalog.descriptions[instance_type],
                image_id=override["ImageId"],
                image=self._images.by_id[override["ImageId"]],
                template=template,
                user_data=user_data,
                launched_at=self._now(),
                token=request["ClientToken"],
                reservation=_reservation(template) or self._open_reservation(template, override, capacity_type),
            )
        return [instance.id for instance in reservation.instances]


def _entry(template: Json, override: Json, capacity_type: str) -> Json:
    """What an answer's Instances and Errors have in common."""
    return {
        "LaunchTemplateAndOverrides": {"LaunchTemplateSpecification": template, "Overrides": override},
        "Lifecycle": capacity_type,
    }


def _instance_actions(template: Json) -> list[str]:
    """Returns the IAM actions that launching an instance from the template needs."""
    if "IamInstanceProfile" in template:
        return ["ec2:RunInstances", "iam:PassRole"]
    return ["ec2:RunInstances"]


def _validate_tags(template: Json, is_spot: bool) -> None:
    tagged = {each["ResourceType"] for each in template.get("TagSpecifications", ())}
    if "spot-instances-request" in tagged and not is_spot:
        raise EC2ClientError("InvalidParameterValue", "spot-instances-request is not taggable for this operation.")


def _vcpus(description: Json) -> int:
    return int(description["VCpuInfo"]["DefaultVCpus"])


def _reservation(template: Json) -> str:
    target = template.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget", {})
    return str(target.get("CapacityReservationId", ""))


def _user_data(template: Json) -> bytes:
    return base64.b64decode(template["UserData"].as_bytes()) if template.get("UserData") else b""
