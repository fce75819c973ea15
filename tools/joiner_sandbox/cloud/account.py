"""The mock AWS account: moto, and the parts of AWS that it lacks."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

from moto.core.base_backend import BackendDict
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models import ec2_backends
from moto.ec2.responses import EC2Response

from joiner.aws.clients import Json
from joiner.model import events
from joiner.model.config.cluster import Config
from joiner_sandbox.bus import Bus
from joiner_sandbox.clock import SandboxClock
from joiner_sandbox.cloud import authenticator, shortcuts
from joiner_sandbox.cloud.catalog import MockCatalog
from joiner_sandbox.cloud.fleets import Fleets, Machine
from joiner_sandbox.cloud.images import Images
from joiner_sandbox.cloud.instances import Instances
from joiner_sandbox.cloud.seed_resources import ResourceSeeder
from joiner_sandbox.cloud.server import CloudServer
from joiner_sandbox.control_plane import VERSION, ControlPlane
from joiner_sandbox.environment import ACCOUNT

CLUSTER_ROLE = "eks-cluster"


class Account:
    """The mock account. Creating an Account empties moto, so only the newest is of use."""

    def __init__(
        self,
        server: CloudServer,
        plane: ControlPlane,
        config: Config,
        region: str,
        types: Collection[str] | None,
        bus: Bus,
        clock: SandboxClock,
    ) -> None:
        self.lock, self._plane, self._bus, self.clock = server.lock, plane, bus, clock
        self.cluster = config.cluster
        self.arn = f"arn:aws:eks:{region}:{ACCOUNT}:cluster/{self.cluster.name}"
        self.on_terminate: Callable[[str], None] = lambda _: None  # before TerminateInstances takes effect
        self.on_stop: Callable[[str], None] = lambda _: None  # before StopInstances takes effect
        self.described: Json = {}  # laid over what DescribeCluster says
        self.certificate_authority = plane.certificate_authority  # a rotation adds a certificate to this bundle
        self.zonal_shifts: list[Json] = []
        self.lambda_concurrency = {"ConcurrentExecutions": 1000, "UnreservedConcurrentExecutions": 1000}
        self._server, self._region, self._entries = server, region, list[str]()
        self.version = config.cluster.version or VERSION
        with self.lock:
            BackendDict.reset()
            self.ec2 = ec2_backends[ACCOUNT][region]
            zones = [zone.name for zone in self.ec2.describe_availability_zones()[:3]]
            self.catalog, self.images = MockCatalog(zones, types), Images(self.ec2)
            self.fleets = Fleets(self.ec2, self.catalog, self.images, clock.now)
            self.instances = Instances(self.ec2, self.fleets, clock.now)
            self.seeder = ResourceSeeder(self.ec2, self.images, zones)
            server.handlers = {
                "AWSEvents.PutEvents": bus.put_events,
                "AWSPriceListService.GetProducts": self.catalog.get_products,
                "AmazonSSM.GetParameters": self.images.get_parameters,
                "AWSEvents.StartReplay": bus.start_replay,
                "AWSEvents.DescribeReplay": lambda _: {"State": "COMPLETED"},
                "ServiceQuotasV20190624.GetServiceQuota": self._quota,
                "/2016-08-19/account-settings": lambda _: {"AccountLimit": self.lambda_concurrency},
                f"/clusters/{self.cluster.name}/access-entries": lambda _: {"accessEntries": list(self._entries)},
                f"/clusters/{self.cluster.name}/updates": self._update_version,
                f"/clusters/{self.cluster.name}": self._describe_cluster,
                f"/managedresources/{self.arn}": lambda _: {"appliedWeights": {}, "zonalShifts": self.zonal_shifts},
                authenticator.PATH: lambda request: authenticator.review(self.cluster.name, request),
            }

    def authorize_node_role(self, name: str) -> None:
        arn = f"arn:aws:iam::{ACCOUNT}:role/{name}"
        self._entries.append(arn)
        entry = {"accessEntry": {"principalArn": arn, "type": "EC2_LINUX"}}
        self._server.handlers[f"/clusters/{self.cluster.name}/access-entries/{arn}"] = lambda _: entry

    def _update_version(self, request: Json) -> Json:
        """UpdateClusterVersion. It changes what EKS reports, and so the images. The API server stays as it is."""
        self.version = request["version"]
        return {"update": {"id": "sandbox", "status": "Successful", "type": "VersionUpdate"}}

    def _quota(self, request: Json) -> Json:
        capacity_type = "spot" if request["QuotaCode"] == "L-34B43A08" else "on-demand"
        return {"Quota": {"Value": self.fleets.vcpu_quotas.get(capacity_type, 100_000)}}

    def end_instance(self, instance_id: str, code: str = "", message: str = "") -> None:
        """Terminates an instance, as when EC2 reclaims it or someone other than Joiner terminates it.

        `code` and `message` become its StateReason.
        """
        if code:
            self.fleets.machines[instance_id].state_reason = {"Code": code, "Message": f"{code}: {message}"}
        self._end([instance_id])

    def ec2_operations(self) -> dict[str, Callable[[Json], Json]]:
        return {
            "create_fleet": self.fleets.create_fleet,
            "terminate_instances": self._terminate_instances,
            "stop_instances": self._stop_instances,
            "start_instances": self._start_instances,
            "describe_instances": self.instances.describe_instances,
            "describe_instance_status": self.instances.describe_instance_status,
            "create_capacity_reservation": self.fleets.reservations.create_capacity_reservation,
            "cancel_capacity_reservation": self.fleets.reservations.cancel_capacity_reservation,
            "describe_capacity_reservations": self.fleets.reservations.describe_capacity_reservations,
            "get_ebs_default_kms_key_id": lambda _: {"KmsKeyId": "alias/aws/ebs"},
            "describe_instance_types": self.catalog.describe_instance_types,
            "describe_instance_type_offerings": self.catalog.describe_instance_type_offerings,
            "describe_spot_price_history": self.catalog.describe_spot_price_history,
            "describe_placement_groups": self._describe_placement_groups,
        }

    def _terminate_instances(self, request: Json) -> Json:
        for instance_id in request["InstanceIds"]:
            self.on_terminate(instance_id)
        return self._end(request["InstanceIds"])

    def _stop_instances(self, request: Json) -> Json:
        """An instance is `stopped` at once, where EC2 would take a minute."""
        for machine in self._existing_machines(request):
            if machine.capacity_type == "spot":
                raise EC2ClientError("UnsupportedOperation", "A one-time Spot Instance cannot be stopped.")
            if not machine.is_stopped:
                self.on_stop(machine.instance_id)
                self.ec2.stop_instances([machine.instance_id])
                machine.is_stopped = True
                self._bus.notify(events.STATE_CHANGE, {"instance-id": machine.instance_id, "state": "stopped"})
        return {"StoppingInstances": [{"InstanceId": each} for each in request["InstanceIds"]]}

    def _start_instances(self, request: Json) -> Json:
        for machine in self._existing_machines(request):
            if machine.is_stopped:
                if self.fleets.sold_out(machine.description["InstanceType"], machine.zone, machine.capacity_type):
                    error = EC2ClientError("InsufficientInstanceCapacity", "Insufficient capacity.")
                    error.code = 500
                    raise error
                self.ec2.start_instances([machine.instance_id])
                machine.is_stopped, machine.started_at = False, self.clock.now()
        return {"StartingInstances": [{"InstanceId": each} for each in request["InstanceIds"]]}

    def _existing_machines(self, request: Json) -> list[Machine]:
        machines = [self.fleets.machines[instance_id] for instance_id in request["InstanceIds"]]
        if any(machine.ended_at is not None for machine in machines):
            raise EC2ClientError("IncorrectInstanceState", "The instance is not in a state that allows this.")
        return machines

    def _end(self, instance_ids: list[str]) -> Json:
        with self.lock:
            ended = self.ec2.terminate_instances(instance_ids)
            for instance_id in instance_ids:
                if (machine := self.fleets.machines.get(instance_id)) and machine.ended_at is None:
                    machine.ended_at = self.clock.now()
                    self._bus.notify(events.STATE_CHANGE, {"instance-id": instance_id, "state": "terminated"})
        state = {"Code": 32, "Name": "shutting-down"}
        return {"TerminatingInstances": [{"InstanceId": each.id, "CurrentState": state} for each, _ in ended]}

    def _describe_placement_groups(self, request: Json) -> Json:
        wanted = {*request.get("GroupIds", ()), *request.get("GroupNames", ())}
        return {
            "PlacementGroups": [
                each for each in self.seeder.placement_groups if wanted & {each["GroupId"], each["GroupName"]}
            ]
        }

    def _describe_cluster(self, _: Json) -> Json:
        ipv4 = {"ipFamily": "ipv4", "serviceIpv4Cidr": "10.100.0.0/16"}
        return {
            "cluster": {
                "name": self.cluster.name,
                "version": self.version,
                "endpoint": self._plane.url,
                "certificateAuthority": {"data": self.certificate_authority},
                "kubernetesNetworkConfig": {"ipFamily": "ipv6", "serviceIpv6Cidr": "fd00:1::/108"}
                if self.cluster.ipv6
                else ipv4,
                "arn": self.arn,
                "roleArn": f"arn:aws:iam::{ACCOUNT}:role/{CLUSTER_ROLE}",
                "accessConfig": {"authenticationMode": "API"},
                "logging": {"clusterLogging": [{"types": ["audit"], "enabled": True}]},
                "kubeSchedulerConfig": {"nodeResourcesFit": {"scoringStrategy": self._plane.scoring_strategy}},
                **self.described,
                "resourcesVpcConfig": {
                    "vpcId": self.seeder.vpc,
                    "subnetIds": [each.id for each in self.ec2.describe_subnets() if each.vpc_id == self.seeder.vpc],
                    "clusterSecurityGroupId": self.ec2.get_default_security_group(self.seeder.vpc).id,
                    "endpointPublicAccess": True,
                    "publicAccessCidrs": ["0.0.0.0/0"],
                    **self.described.get("resourcesVpcConfig", {}),
                },
            }
        }

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Installs the sandbox's handlers for some EC2 calls. moto still parses the requests and writes the answers."""

        def served_by(operation: Callable[[Json], Json]) -> Callable[[Any], Any]:
            return lambda response: shortcuts.ApiResult(operation(response._get_params()))

        def run_instances(response: Any) -> Any:
            request = response._get_params()
            return self.fleets.dry_run_instances(request) if request.get("DryRun") else moto_run_instances(response)

        moto_run_instances = EC2Response.run_instances
        operations: dict[str, Any] = {name: served_by(operation) for name, operation in self.ec2_operations().items()}
        operations["run_instances"] = run_instances
        with (
            mock.patch.multiple(EC2Response, create=True, **operations),
            shortcuts.taken(),
        ):
            yield
