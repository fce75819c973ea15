"""Who the nodes and the functions are, to EC2 and to the cluster."""

from aws_cdk import Fn, RemovalPolicy, Stack, aws_eks, aws_iam
from constructs import Construct

from joiner.aws.templates import instance_profile
from joiner.model.classes import STACK_ROLE
from joiner.model.cluster import Config
from joiner_cdk.functions import Functions
from joiner_functions.routes import FUNCTIONS

_NODE_POLICIES = (
    "AmazonEKSWorkerNodePolicy",
    "AmazonEKS_CNI_Policy",
    "AmazonEC2ContainerRegistryPullOnly",
    "AmazonSSMManagedInstanceCore",
)
_KEEP = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE  # running nodes depend on these, and outlive the stack


class NodeIdentity(Construct):
    """An instance profile for each role that a node class names, and the role that JoinerNodeRole stands for."""

    def __init__(self, scope: Construct, id: str, config: Config) -> None:
        super().__init__(scope, id)
        self.role_arns: list[str] = []
        cluster, classes = config.cluster.name, list(config.classes.values())
        # Profiles are global and outlive the stack, so their names hold its unique id.
        self.profile_prefix = f"joiner-{cluster[:64]}-{Fn.select(2, Fn.split('/', Stack.of(self).stack_id))}"
        by_profile = {
            instance_profile(self.profile_prefix, each): each for each in classes if not each.instance_profile
        }
        for profile, node_class in by_profile.items():
            if node_class.role == STACK_ROLE:
                name = self._stack_role(cluster, node_class.is_windows)
            else:
                name = node_class.role
                self.role_arns += [
                    self._role_arn(name),
                    self._role_arn(f"*/{name}"),
                ]  # the second, for a role with a path
            created = aws_iam.CfnInstanceProfile(
                self, f"Profile{profile[-16:]}", instance_profile_name=profile, roles=[name]
            )
            created.apply_removal_policy(_KEEP)
        if any(each.instance_profile for each in classes):
            self.role_arns.append(self._role_arn("*"))  # only the account knows which role an existing profile holds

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
        role.apply_removal_policy(_KEEP)
        entry.apply_removal_policy(_KEEP)
        self.role_arns.append(role.role_arn)
        return str(role.role_name)

    def _role_arn(self, name: str) -> str:
        return str(Stack.of(self).format_arn(service="iam", region="", resource="role", resource_name=name))


def admit_functions(functions: Functions, cluster: str) -> None:
    for name, function in FUNCTIONS.items():
        if function.kubernetes_group:
            aws_eks.CfnAccessEntry(
                functions,
                f"{name.capitalize()}Access",
                cluster_name=cluster,
                principal_arn=functions.by_name[name].role.role_arn,
                kubernetes_groups=[function.kubernetes_group],
            )
