"""The part of the Cluster document that shapes the stack."""

from msgspec import Struct

# What has to be reached from subnets without NAT.
FUNCTION_ENDPOINTS = ("ec2", "eks", "ssm", "events", "s3", "dynamodb")
NODE_ENDPOINTS = ("ec2", "s3", "ecr.api", "ecr.dkr", "sts")
PRICING_REGIONS = ("us-east-1", "eu-central-1", "ap-south-1")


class Network(Struct, frozen=True, omit_defaults=True):
    """Where the functions run, for a cluster whose API endpoint is private."""

    vpc: str
    subnets: tuple[str, ...]
    cluster_security_group: str = ""
    security_groups: tuple[str, ...] = ()
    endpoints: tuple[str, ...] = ()
    route_tables: tuple[str, ...] = ()
    cidrs: tuple[str, ...] = ()


class Deployment(Struct, frozen=True, omit_defaults=True):
    network: Network | None = None
    applies_rbac: bool = True
    alarm_topic: str = ""
    log_retention_days: int = 30
    live_roles: tuple[str, ...] = ()  # this and the next are what live node classes may name
    live_parameters: tuple[str, ...] = ()
    # What exists already, and is never created or deleted.
    function_roles: dict[str, str] = {}
    node_role: str = ""
    instance_profiles: dict[str, str] = {}  # by the name of the role that each holds
    access_entries: tuple[str, ...] = ()  # names of the roles that have one
    permissions_boundary: str = ""
    ebs_keys: tuple[str, ...] = ()
