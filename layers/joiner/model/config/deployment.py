"""The part of the Cluster manifest that configures Joiner's CloudFormation stack."""

from msgspec import Struct

# The AWS services that the Lambdas and the nodes need VPC endpoints for, in subnets without NAT.
FUNCTION_ENDPOINTS = ("ec2", "eks", "ssm", "events", "s3", "dynamodb")
NODE_ENDPOINTS = ("ec2", "s3", "ecr.api", "ecr.dkr", "sts")
PRICING_REGIONS = ("us-east-1", "eu-central-1", "ap-south-1")  # the only ones with a Pricing API endpoint


class Network(Struct, frozen=True, omit_defaults=True):
    """The VPC that the Lambdas run in, for a cluster whose API endpoint is private."""

    vpc: str
    subnets: tuple[str, ...]
    cluster_security_group: str = ""  # the stack adds a rule to this group that lets the Lambdas in
    security_groups: tuple[str, ...] = ()  # existing groups for the Lambdas
    endpoints: tuple[str, ...] = ()  # the services for which the stack creates VPC endpoints
    route_tables: tuple[str, ...] = ()  # for the gateway endpoints of S3 and DynamoDB
    cidrs: tuple[str, ...] = ()  # the address ranges that may reach the interface endpoints


class Otlp(Struct, frozen=True, omit_defaults=True):
    """The OpenTelemetry receiver that metrics are pushed to."""

    endpoint: str  # the whole URL
    headers_parameter: str = ""  # the SSM parameter that holds the request's headers, such as its credentials
    temporality: str = "cumulative"  # of counters; or "delta"

    @property
    def wants_deltas(self) -> bool:
        return self.temporality == "delta"


class Deployment(Struct, frozen=True, omit_defaults=True):
    """The settings of Joiner's stack. This is not a Kubernetes Deployment."""

    network: Network | None = None
    applies_rbac: bool = True  # whether the stack applies Joiner's Kubernetes roles itself
    alarm_topic: str = ""  # the ARN of the SNS topic that alarms notify
    log_retention_days: int = 30
    live_roles: tuple[str, ...] = ()  # the IAM roles that live node classes may name
    live_parameters: tuple[str, ...] = ()  # the SSM parameters that live node classes may name
    tags: dict[str, str] = {}  # for the stack's resources
    otlp: Otlp | None = None

    # Existing resources, which the stack uses and never creates or deletes.
    function_roles: dict[str, str] = {}  # role ARNs, by Lambda
    node_role: str = ""  # used in place of the node role that the stack would create
    instance_profiles: dict[str, str] = {}  # profile names, by the name of the role that each holds
    access_entries: tuple[str, ...] = ()  # the names of the roles that already have an EKS access entry
    permissions_boundary: str = ""
    ebs_keys: tuple[str, ...] = ()  # the ARNs of the KMS keys that encrypt nodes' volumes
