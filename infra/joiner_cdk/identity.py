"""Who the nodes and the functions are, to EC2 and to the cluster."""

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
KEEP = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE  # running nodes depend on these, and outlive the stack


class NodeIdentity(Construct):
    """An instance profile for each role that a node class names, and the role that JoinerNodeRole stands for."""

    def __init__(self, scope: Construct, id: str, config: Config) -> None:
        super().__init__(scope, id)
        self.role_arns: list[str] = []
        cluster, classes = config.cluster.name, config.identities
        # Profiles are global and outlive the stack, so their names hold its unique id.
        self.profile_prefix = f"joiner-{cluster[:64]}-{Fn.select(2, Fn.split('/', Stack.of(self).stack_id))}"
        existing = config.cluster.deployment
        held_by = {profile: role for role, profile in existing.instance_profiles.items()}
        by_profile = {instance_profile(self.profile_prefix, each, config.cluster): each for each in classes}
        for profile, node_class in by_profile.items():
            # Only the account knows which role a class's own profile holds, unless the Cluster says.
            name = held_by.get(profile, "*") if node_class.instance_profile else role_of(node_class, config.cluster)
            if name == STACK_ROLE:
                name = self._stack_role(cluster, node_class.is_windows)
            else:
                self.role_arns += [self._role_arn(name), self._role_arn(f"*/{name}")]  # the second, for one with a path
            if not (node_class.instance_profile or profile in held_by):
                created = aws_iam.CfnInstanceProfile(
                    self, f"Profile{profile[-16:]}", instance_profile_name=profile, roles=[name]
                )
                created.apply_removal_policy(KEEP)
        if existing.node_role and existing.node_role not in existing.access_entries:
            arn = self._role_arn(existing.node_role)
            entry = aws_eks.CfnAccessEntry(
                self, "NodeAccess", cluster_name=cluster, principal_arn=arn, type="EC2_LINUX"
            )
            entry.apply_removal_policy(KEEP)

    def _stack_role(self, cluster: str, windows: bool) -> str:
        """A role has one access entry, of one type, so Windows needs a role of its own."""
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
        role.apply_removal_policy(KEEP)
        entry.apply_removal_policy(KEEP)
        self.role_arns.append(role.role_arn)
        return str(role.role_name)

    def _role_arn(self, name: str) -> str:
        return str(Stack.of(self).format_arn(service="iam", region="", resource="role", resource_name=name))


def admit_functions(functions: Functions, cluster: Cluster) -> None:
    """Setup is a cluster administrator where it applies the ClusterRoles, as nothing less may create them."""
    deployment, entry = cluster.deployment, aws_eks.CfnAccessEntry
    administrator = entry.AccessPolicyProperty(
        policy_arn=f"arn:{Aws.PARTITION}:eks::aws:cluster-access-policy/AmazonEKSClusterAdminPolicy",
        access_scope=entry.AccessScopeProperty(type="cluster"),
    )
    for name, function in FUNCTIONS.items():
        has_one = deployment.function_roles.get(name, "").rpartition("/")[2] in deployment.access_entries
        if function.kubernetes_group and not has_one:
            entry(
                functions,
                f"{name.capitalize()}Access",
                cluster_name=cluster.name,
                principal_arn=functions.by_name[name].role.role_arn,
                kubernetes_groups=[function.kubernetes_group],
                access_policies=[administrator] if name == "setup" and deployment.applies_rbac else None,
            )
