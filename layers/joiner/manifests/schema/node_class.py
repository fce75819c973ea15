"""The schema of the karpenter.k8s.aws/v1 EC2NodeClass."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from joiner.manifests.schema.base import Document, NonNegativeInt, Schema, Text, matching
from joiner.manifests.schema.kubelet import Kubelet
from joiner.model.k8s.quantities import GIB, parse_amount

FAMILIES = ("AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022", "Windows2025", "Custom")
MAX_TAGS = 44  # EC2 takes 50, and Joiner adds up to six

_MAX_VOLUME_GIB = {"standard": 1024, "gp2": 16384, "io1": 16384, "sc1": 16384, "st1": 16384, "gp3": 65536, "io2": 65536}
_ALIAS = (
    r"(?:al2|al2023)@(?:latest|v[0-9]{8})"
    r"|bottlerocket@(?:latest|v?[0-9]+\.[0-9]+\.[0-9]+[-a-z0-9]*)"
    r"|windows(?:2019|2022|2025)@latest"
)
_ALIAS_RULE = "an alias such as al2023@latest, al2023@v20250915, bottlerocket@v1.47.0 or windows2022@latest"


def _resource_id(prefix: str) -> object:
    """Returns a validator for an EC2 resource id, such as subnet-0123456789abcdef0."""
    return matching(rf"{prefix}-[0-9a-z]+", f"an id of the form {prefix}-0123456789abcdef0")


NonEmptyText = Annotated[Text, Field(min_length=1)]
SelectorTags = Annotated[dict[NonEmptyText, NonEmptyText], Field(max_length=20)]
IamName = Annotated[
    Text, matching(r"[A-Za-z0-9_+=,.@-]{1,128}", "an IAM name: give the name alone, not an ARN or a path")
]
VolumeSize = Annotated[
    Text, matching(r"[1-9][0-9]{0,5}(?:Gi|G|Ti|T)", "a volume size in Gi, G, Ti or T, such as 100Gi")
]


class Term(Schema):
    """A selector term. A resource must match all the fields of a term, and any one term of a list."""

    def check_fields(self, exclusive: tuple[str, ...]) -> Self:
        """Raises ValueError if the term selects nothing, or combines one of the `exclusive` fields with another."""
        set_fields = {name for name, value in self.model_dump(by_alias=True).items() if value}
        if set_fields <= {"owner"}:  # an owner only narrows what the other fields select
            fields = [field.alias for field in type(self).model_fields.values() if field.alias != "owner"]
            raise ValueError(f"this term selects nothing; set {' or '.join(map(str, fields))}")
        for name in exclusive:
            if name in set_fields and len(set_fields) > 1:
                raise ValueError(f"{name} must stand alone in its term; start a new list item for the other fields")
        return self


class SubnetTerm(Term):
    tags: SelectorTags = {}
    """Tags that a resource must all have. A value of * matches any value."""
    id: Annotated[Text, _resource_id("subnet")] = ""
    """A subnet's id."""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("id",))


class SecurityGroupTerm(Term):
    tags: SelectorTags = {}
    """Tags that a resource must all have. A value of * matches any value."""
    id: Annotated[Text, _resource_id("sg")] = ""
    """A security group's id."""
    name: Text = ""
    """A security group's name."""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("id", "name"))


class ImageTerm(Term):
    """An item of amiSelectorTerms."""

    alias: Annotated[Text, matching(_ALIAS, _ALIAS_RULE)] = ""
    """An EKS-optimized AMI family and release, such as al2023@latest. It must be the only term."""
    tags: SelectorTags = {}
    """Tags that a resource must all have. A value of * matches any value."""
    id: Annotated[Text, _resource_id("ami")] = ""
    """An AMI's id."""
    name: Text = ""
    """An AMI's name, which may have wildcards."""
    owner: Annotated[
        Text,
        matching(
            r"self|amazon|aws-marketplace|[0-9]{12}",
            "an owner: use self, amazon, aws-marketplace or a 12-digit account",
        ),
    ] = ""
    """The account that owns the AMI, or self, amazon or aws-marketplace."""
    ssm_parameter: Annotated[
        Text, Field(max_length=1011), matching(r"[A-Za-z0-9_.:/-]+", "the name or ARN of an SSM parameter")
    ] = ""
    """The SSM parameter that holds an AMI's id."""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("alias", "id", "ssmParameter"))


class PlacementGroupTerm(Term):
    id: Annotated[Text, _resource_id("pg")] = ""
    """The placement group's id."""
    name: Text = ""
    """The placement group's name."""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("id",))


class ReservationTerm(Schema):
    """An item of capacityReservationSelectorTerms. An empty term gets only a warning, so this is not a `Term`."""

    id: Annotated[Text, _resource_id("cr")] = ""
    """A capacity reservation's id."""
    tags: SelectorTags = {}
    """Tags that a resource must all have. A value of * matches any value."""
    owner_id: Text = Field(default="", alias="ownerID")
    """The account that owns the reservation."""
    instance_match_criteria: Literal["open", "targeted"] | None = None
    """Selects only open, or only targeted, reservations."""


class Ebs(Schema):
    """The EBS volume of a block device mapping."""

    volume_size: VolumeSize | None = None
    """The size, such as 100Gi. It may be left out with a snapshotID."""
    volume_type: Literal["standard", "gp2", "gp3", "io1", "io2", "sc1", "st1"] | None = None
    """The EBS volume type."""
    snapshot_id: Annotated[Text, _resource_id("snap")] | None = Field(default=None, alias="snapshotID")
    """The snapshot that the volume starts from."""
    iops: NonNegativeInt | None = None
    """The I/O operations a second, for gp3, io1 and io2."""
    throughput: NonNegativeInt | None = None
    """The MiB a second, for gp3."""
    encrypted: StrictBool | None = None
    """Whether the volume is encrypted."""
    kms_key_id: Annotated[Text, matching(r"[A-Za-z0-9_:/-]+", "a KMS key's id, alias or ARN")] | None = Field(
        default=None, alias="kmsKeyID"
    )
    """The KMS key that encrypts it. Write the key's ARN, so that the stack can grant its use."""
    delete_on_termination: StrictBool | None = None
    """Whether the volume is deleted with its instance."""
    volume_initialization_rate: Annotated[StrictInt, Field(ge=100, le=300)] | None = None
    """The MiB a second at which the snapshot's blocks are fetched."""

    @model_validator(mode="after")
    def _check_ec2_accepts_volume(self) -> Self:
        if not (self.volume_size or self.snapshot_id):
            raise ValueError("a volume needs volumeSize or snapshotID; add one")
        most_gib = _MAX_VOLUME_GIB[self.volume_type or "gp3"]
        if self.volume_size and parse_amount("bytes", self.volume_size) > most_gib * GIB:
            kind = f"of type {self.volume_type} " if self.volume_type else ""
            raise ValueError(
                f"a volumeSize of {self.volume_size} is too large; a volume {kind}has {most_gib // 1024}Ti at most"
            )
        if self.throughput and self.volume_type not in (None, "gp3"):
            raise ValueError("EC2 takes throughput only for gp3; remove it, or change volumeType")
        if self.iops and self.volume_type not in (None, "gp3", "io1", "io2"):
            raise ValueError("EC2 takes iops only for gp3, io1 and io2; remove it, or change volumeType")
        if self.volume_type in ("io1", "io2") and not self.iops:
            raise ValueError(f"{self.volume_type} needs iops; add it")
        if self.volume_initialization_rate and not self.snapshot_id:
            raise ValueError("volumeInitializationRate applies only to a snapshot; add snapshotID, or remove it")
        return self


class BlockDeviceMapping(Schema):
    device_name: Annotated[Text, matching(r"[A-Za-z0-9/]+", "a device name such as /dev/xvda")]
    """The device, such as /dev/xvda."""
    ebs: Ebs
    """The EBS volume."""
    root_volume: StrictBool = False
    """Whether the kubelet keeps pods' storage on this volume."""


class MetadataOptions(Schema):
    """The settings of the instance metadata service, with the defaults of Karpenter v1."""

    http_endpoint: Literal["enabled", "disabled"] = "enabled"
    """Whether the service is on. The default is enabled."""
    http_protocol_ipv6: Literal["enabled", "disabled"] = Field(default="disabled", alias="httpProtocolIPv6")
    """Whether it answers over IPv6. The default is disabled."""
    http_put_response_hop_limit: Annotated[StrictInt, Field(ge=1, le=64)] = 1
    """How many hops a token may travel. The default of 1 keeps it from most pods."""
    http_tokens: Literal["required", "optional"] = "required"
    """Whether IMDSv2 is required, which is the default."""


class NetworkInterface(Schema):
    network_card_index: NonNegativeInt
    """The network card."""
    device_index: NonNegativeInt
    """The interface's position on that card."""
    interface_type: Literal["interface", "efa-only"]
    """An ordinary interface, or an EFA with no IP address."""


class ConnectionTracking(Schema):
    """The idle timeouts of the network interfaces' tracked connections, in seconds."""

    tcp_established_timeout: Annotated[StrictInt, Field(ge=60, le=432_000)] | None = None
    """For established TCP connections."""
    udp_stream_timeout: Annotated[StrictInt, Field(ge=60, le=180)] | None = None
    """For UDP flows that have had more than one exchange."""
    udp_timeout: Annotated[StrictInt, Field(ge=30, le=60)] | None = None
    """For other UDP flows."""


class CpuOptions(Schema):
    nested_virtualization: Literal["enabled", "disabled"] | None = None
    """Whether the instance can run virtual machines."""


class NodeClassSpec(Schema):
    subnet_selector_terms: Annotated[list[SubnetTerm], Field(min_length=1, max_length=30)]
    """The subnets. In each zone, the one with the most free addresses is used."""
    security_group_selector_terms: Annotated[list[SecurityGroupTerm], Field(min_length=1, max_length=30)]
    """The security groups of every node."""
    ami_selector_terms: Annotated[list[ImageTerm], Field(min_length=1, max_length=30)]
    """The AMIs. A node gets the newest that suits its instance type."""
    ami_family: (
        Literal["AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022", "Windows2025", "Custom"] | None
    ) = None
    """How the AMI boots, which decides the form of its user data. It is required without an alias."""
    role: IamName | None = None
    """The name of the nodes' IAM role. JoinerNodeRole stands for the role that the stack makes."""
    instance_profile: IamName | None = None
    """An existing instance profile, in place of role."""
    kubelet: Kubelet = Kubelet()
    """The kubelet's settings."""
    user_data: Text = ""
    """User data, which is merged with what joins the node to the cluster."""
    tags: Annotated[
        dict[Annotated[NonEmptyText, Field(max_length=128)], Annotated[Text, Field(max_length=256)]],
        Field(max_length=MAX_TAGS),
    ] = {}
    """Tags for the instances, their volumes and their network interfaces."""
    block_device_mappings: Annotated[list[BlockDeviceMapping], Field(max_length=50)] = []
    """The EBS volumes. By default they are the AMI family's."""
    instance_store_policy: Literal["RAID0"] | None = None
    """With RAID0, pods' ephemeral storage is on the instance store."""
    metadata_options: MetadataOptions = MetadataOptions()
    """The settings of the instance metadata service."""
    detailed_monitoring: StrictBool = False
    """Whether EC2 reports metrics every minute."""
    associate_public_ip_address: StrictBool | None = Field(default=None, alias="associatePublicIPAddress")
    """Whether a node gets a public address. By default the subnet decides."""
    ip_prefix_count: NonNegativeInt | None = None
    """How many address prefixes each network interface starts with."""
    network_interfaces: Annotated[list[NetworkInterface], Field(max_length=150)] = []
    """The network interfaces. By default a node has one, and EFAs if its pods ask for them."""
    connection_tracking: ConnectionTracking = ConnectionTracking()
    """The idle timeouts of tracked connections, in seconds. Only Nitro types take them."""
    cpu_options: CpuOptions = CpuOptions()
    """The processor's options."""
    placement_group_selector: PlacementGroupTerm | None = None
    """The placement group of every node."""
    capacity_reservation_selector_terms: Annotated[list[ReservationTerm], Field(max_length=30)] = []
    """The capacity reservations and Capacity Blocks that nodes may use. No other is used."""
    context: Text = ""
    """Passed to CreateFleet as its Context."""


class EC2NodeClass(Document):
    """The AWS settings of a NodePool's nodes."""

    spec: NodeClassSpec
    """The nodes' AMIs, network, identity, disks and kubelet settings."""
