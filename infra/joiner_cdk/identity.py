"""The nodes' IAM roles and instance profiles, and the EKS access entries for the nodes and the functions."""

from typing import Any

from aws_cdk import Aws, Fn, RemovalPolicy, Stack, aws_eks, aws_iam
from constructs import Construct

from joiner.aws.templates import instance_profile, role_of
from joiner.model.config.cluster import Cluster, Config
from joiner.model.config.node_class import STACK_ROLE
from joiner_cdk.functions import Functions
from joiner_cdk.waivers import waive
from joiner_functions.routes import FUNCTIONS

_NODE_POLICIES = (
    "AmazonEKSWorkerNodePolicy",
    "AmazonEKS_CNI_Policy",
    "AmazonEC2ContainerRegistryPullOnly",
    "AmazonSSMManagedInstanceCore",
)
_READ_IN_SHADOW_MODE = ("provision", "consolidate", "watch")  # the functions that call Kubernetes in that mode
_UNBOUND_GROUP = "joiner-shadow"  # has no role, unlike the groups that an active deploy may have left bound
# The removal policy for resources that running nodes depend on, because nodes outlive the stack.
RETAIN = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE


class NodeIdentity(Construct):
    """An instance profile for each role that a node class names, and the role that JoinerNodeRole stands for.

    `role_arns` lists the roles that the functions must be allowed to pass to EC2.
    """

    def __init__(self, scope: Construct, id: str, config: Config) -> None:
        super().__init__(scope, id)
        self.role_arns: list[str] = []
        cluster = config.cluster.name
        # Instance profiles are global and outlive the stack, so their names include the stack's unique id.
        self.profile_prefix = f"joiner-{cluster[:64]}-{Fn.select(2, Fn.split('/', Stack.of(self).stack_id))}"
        existing = config.cluster.deployment
        role_by_profile = {profile: role for role, profile in existing.instance_profiles.items()}
        class_by_profile = {
            instance_profile(self.profile_prefix, node_class, config.cluster): node_class
            for node_class in config.identity_classes
        }
        for profile, node_class in class_by_profile.items():
            # If a node class names a profile, the profile's role is unknown ("*") unless the Cluster document says.
            role_name = (
                role_by_profile.get(profile, "*")
                if node_class.instance_profile
                else role_of(node_class, config.cluster)
            )
            if role_name == STACK_ROLE:
                role_name = self._create_node_role(cluster, node_class.is_windows)
            else:
                # The second ARN matches a role that has a path.
                self.role_arns += [self._role_arn(role_name), self._role_arn(f"*/{role_name}")]
            if not (node_class.instance_profile or profile in role_by_profile):
                new_profile = aws_iam.CfnInstanceProfile(
                    self, f"Profile{profile[-16:]}", instance_profile_name=profile, roles=[role_name]
                )
                new_profile.apply_removal_policy(RETAIN)
        if existing.node_role and existing.node_role not in existing.access_entries:
            arn = self._role_arn(existing.node_role)
            entry = aws_eks.CfnAccessEntry(
                self, "NodeAccess", cluster_name=cluster, principal_arn=arn, type="EC2_LINUX"
            )
            entry.apply_removal_policy(RETAIN)

    def _create_node_role(self, cluster: str, windows: bool) -> str:
        """Creates a node role with its access entry, and returns the role's name.

        Windows nodes need a separate role, because a role has only one access entry, and an entry has only one type.
        """
        system = "Windows" if windows else "Linux"
        policies = [aws_iam.ManagedPolicy.from_aws_managed_policy_name(name) for name in _NODE_POLICIES]
        role = aws_iam.Role(
            self, f"{system}Role", assumed_by=aws_iam.ServicePrincipal("ec2.amazonaws.com"), managed_policies=policies
        )
        entry = aws_eks.CfnAccessEntry(
            self, f"{system}Access", cluster_name=cluster, principal_arn=role.role_arn, type=f"EC2_{system.upper()}"
        )
        for name in _NODE_POLICIES:
            policy = f"arn:<AWS::Partition>:iam::aws:policy/{name}"
            waive(role, f"IAM4[Policy::{policy}]", "EKS documents this policy for nodes, and keeps it up to date.")
        role.apply_removal_policy(RETAIN)
        entry.apply_removal_policy(RETAIN)
        self.role_arns.append(role.role_arn)
        return str(role.role_name)

    def _role_arn(self, name: str) -> str:
        return str(Stack.of(self).format_arn(service="iam", region="", resource="role", resource_name=name))


def add_function_access_entries(functions: Functions, cluster: Cluster) -> None:
    """Creates an access entry for each function that calls Kubernetes, unless the function's role already has an entry.

    If setup applies the ClusterRoles, setup becomes a cluster administrator, because no lesser policy may create them.
    Shadow mode allows no administrator, so the functions then read through a policy of EKS's own.
    """
    deployment = cluster.deployment
    for name, function in FUNCTIONS.items():
        existing_role_name = deployment.function_roles.get(name, "").rpartition("/")[2]
        if not function.kubernetes_group or existing_role_name in deployment.access_entries:
            continue
        groups, policy = [function.kubernetes_group], None
        if deployment.applies_rbac and cluster.shadow:
            groups, policy = [_UNBOUND_GROUP], "AmazonEKSAdminViewPolicy" if name in _READ_IN_SHADOW_MODE else None
        elif deployment.applies_rbac and name == "setup":
            policy = "AmazonEKSClusterAdminPolicy"
        aws_eks.CfnAccessEntry(
            functions,
            f"{name.capitalize()}Access",
            cluster_name=cluster.name,
            principal_arn=functions.by_name[name].role.role_arn,
            kubernetes_groups=groups,
            access_policies=[_access_policy(policy)] if policy else None,
        )


def _access_policy(name: str) -> Any:
    return aws_eks.CfnAccessEntry.AccessPolicyProperty(
        policy_arn=f"arn:{Aws.PARTITION}:eks::aws:cluster-access-policy/{name}",
        access_scope=aws_eks.CfnAccessEntry.AccessScopeProperty(type="cluster"),
    )
