"""The schema of the karpenter.k8s.aws/v1 EC2NodeClass."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from joiner.manifests.schema.base import Document, NonNegativeInt, Schema, Text, matching
from joiner.manifests.schema.kubelet import Kubelet

FAMILIES = ("AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022", "Windows2025", "Custom")
MAX_TAGS = 44  # EC2 takes 50, and Joiner adds up to six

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
    id: Annotated[Text, _resource_id("subnet")] = ""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("id",))


class SecurityGroupTerm(Term):
    tags: SelectorTags = {}
    id: Annotated[Text, _resource_id("sg")] = ""
    name: Text = ""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("id", "name"))


class ImageTerm(Term):
    """An item of amiSelectorTerms."""

    alias: Annotated[Text, matching(_ALIAS, _ALIAS_RULE)] = ""
    tags: SelectorTags = {}
    id: Annotated[Text, _resource_id("ami")] = ""
    name: Text = ""
    owner: Annotated[
        Text,
        matching(
            r"self|amazon|aws-marketplace|[0-9]{12}",
            "an owner: use self, amazon, aws-marketplace or a 12-digit account",
        ),
    ] = ""
    ssm_parameter: Annotated[Text, matching(r"[A-Za-z0-9_.:/-]{1,1011}", "the name or ARN of an SSM parameter")] = ""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("alias", "id", "ssmParameter"))


class PlacementGroupTerm(Term):
    id: Annotated[Text, _resource_id("pg")] = ""
    name: Text = ""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        return self.check_fields(exclusive=("id",))


class ReservationTerm(Schema):
    """An item of capacityReservationSelectorTerms. An empty term gets only a warning, so this is not a `Term`."""

    id: Annotated[Text, _resource_id("cr")] = ""
    tags: SelectorTags = {}
    owner_id: Text = Field(default="", alias="ownerID")
    instance_match_criteria: Literal["open", "targeted"] | None = None


class Ebs(Schema):
    """The EBS volume of a block device mapping."""

    volume_size: VolumeSize | None = None
    volume_type: Literal["standard", "gp2", "gp3", "io1", "io2", "sc1", "st1"] | None = None
    snapshot_id: Annotated[Text, _resource_id("snap")] | None = Field(default=None, alias="snapshotID")
    iops: NonNegativeInt | None = None
    throughput: NonNegativeInt | None = None
    encrypted: StrictBool | None = None
    kms_key_id: Annotated[Text, matching(r"[A-Za-z0-9_:/-]+", "a KMS key's id, alias or ARN")] | None = Field(
        default=None, alias="kmsKeyID"
    )
    delete_on_termination: StrictBool | None = None
    volume_initialization_rate: Annotated[StrictInt, Field(ge=100, le=300)] | None = None

    @model_validator(mode="after")
    def _check_ec2_accepts_volume(self) -> Self:
        if not (self.volume_size or self.snapshot_id):
            raise ValueError("a volume needs volumeSize or snapshotID; add one")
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
    ebs: Ebs
    root_volume: StrictBool = False


class MetadataOptions(Schema):
    """The settings of the instance metadata service, with the defaults of Karpenter v1."""

    http_endpoint: Literal["enabled", "disabled"] = "enabled"
    http_protocol_ipv6: Literal["enabled", "disabled"] = Field(default="disabled", alias="httpProtocolIPv6")
    http_put_response_hop_limit: Annotated[StrictInt, Field(ge=1, le=64)] = 1
    http_tokens: Literal["required", "optional"] = "required"


class NetworkInterface(Schema):
    network_card_index: NonNegativeInt
    device_index: NonNegativeInt
    interface_type: Literal["interface", "efa-only"]


class ConnectionTracking(Schema):
    """The idle timeouts of the network interfaces' tracked connections, in seconds."""

    tcp_established_timeout: Annotated[StrictInt, Field(ge=60, le=432_000)] | None = None
    udp_stream_timeout: Annotated[StrictInt, Field(ge=60, le=180)] | None = None
    udp_timeout: Annotated[StrictInt, Field(ge=30, le=60)] | None = None


class CpuOptions(Schema):
    nested_virtualization: Literal["enabled", "disabled"] | None = None


class NodeClassSpec(Schema):
    subnet_selector_terms: Annotated[list[SubnetTerm], Field(min_length=1, max_length=30)]
    security_group_selector_terms: Annotated[list[SecurityGroupTerm], Field(min_length=1, max_length=30)]
    ami_selector_terms: Annotated[list[ImageTerm], Field(min_length=1, max_length=30)]
    ami_family: (
        Literal["AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022", "Windows2025", "Custom"] | None
    ) = None
    role: IamName | None = None
    instance_profile: IamName | None = None
    kubelet: Kubelet = Kubelet()
    user_data: Text = ""
    tags: Annotated[
        dict[Annotated[NonEmptyText, Field(max_length=128)], Annotated[Text, Field(max_length=256)]],
        Field(max_length=MAX_TAGS),
    ] = {}
    block_device_mappings: Annotated[list[BlockDeviceMapping], Field(max_length=50)] = []
    instance_store_policy: Literal["RAID0"] | None = None
    metadata_options: MetadataOptions = MetadataOptions()
    detailed_monitoring: StrictBool = False
    associate_public_ip_address: StrictBool | None = Field(default=None, alias="associatePublicIPAddress")
    ip_prefix_count: NonNegativeInt | None = None
    network_interfaces: Annotated[list[NetworkInterface], Field(max_length=150)] = []
    connection_tracking: ConnectionTracking = ConnectionTracking()
    cpu_options: CpuOptions = CpuOptions()
    placement_group_selector: PlacementGroupTerm | None = None
    capacity_reservation_selector_terms: Annotated[list[ReservationTerm], Field(max_length=30)] = []
    context: Text = ""  # passed to CreateFleet as its Context


class EC2NodeClass(Document):
    spec: NodeClassSpec
