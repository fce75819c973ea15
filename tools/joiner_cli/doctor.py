"""`joiner doctor`: finds what would keep Joiner from working, and gives the fix for each problem.

The checks run with the user's credentials, not with the functions' roles.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import yaml

from joiner.aws import prices, selectors
from joiner.aws.clients import AwsError, Json
from joiner.kube import discovery, karpenter, namespace_rbac, pod_groups, provisioning_requests, resource_claims
from joiner.kube.transport import KubeError
from joiner.model.config.cluster import Config, Mode
from joiner.model.config.node_class import STACK_ROLE, ResolvedClass
from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.gangs import AUTOSCALING
from joiner.model.k8s.labels import CAPACITY_TYPE
from joiner.model.k8s.quantities import CPU
from joiner.model.k8s.requirements import Requirement, equal_to, satisfied
from joiner.state import bucket
from joiner.workflows.setup import READ_VERBS, rbac_yaml
from joiner_cli import account_checks, dry_run, leftovers, network_checks, smoke_test
from joiner_cli.account_checks import FAILED, OK, WARNING, Finding
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.eks_cluster import EksCluster

_VCPU_QUOTA_CODES = {ON_DEMAND: "L-1216C47A", SPOT: "L-34B43A08"}  # for the standard instance families
_ASSUMED_MILLICORES = 32_000  # what a pool with no CPU limit counts as, against a quota
_FEW_ADDRESSES = 64
_MAX_SECONDS_BETWEEN_PASSES = 300


class _Check(NamedTuple):
    name: str
    run: Callable[[], Iterator[Finding]]
    success: str  # what to report if `run` yields nothing


class Doctor:
    """Checks a configuration against its cluster and account. `joiner` is None before the first deploy.

    Each `_check_` method yields the problems that it finds.
    """

    def __init__(self, eks: EksCluster, config: Config, joiner: Deployed | None, now: float) -> None:
        self._eks = eks
        self._config = config
        self._joiner = joiner
        self._now = now
        self._update_command = f"aws eks update-cluster-config --name {eks.name}"

    def run_checks(self) -> Iterator[tuple[str, Finding]]:
        """Yields each finding with its check's name. A check that cannot read what it needs gives a warning."""
        for check in self._checks():
            try:
                findings = list(check.run()) or [Finding(OK, check.success)]
            except (AwsError, KubeError, bucket.ConfigError) as error:
                advice = "run it with credentials that may read this, from a network that reaches the API server"
                findings = [Finding(WARNING, f"not checked: {error}", advice)]
            for finding in findings:
                yield check.name, finding

    def _checks(self) -> list[_Check]:
        checks = [
            _Check("authentication mode", self._check_authentication_mode, "the cluster takes access entries"),
            _Check("endpoint", self._check_endpoint, "the functions have a way to the API server"),
            _Check("account", self._check_account, "what the Cluster names exists, and no leftover blocks a deploy"),
            _Check("access", self._check_access, "Joiner and its nodes are admitted, as far as it is deployed"),
            _Check("node classes", self._check_node_classes, "subnets, security groups and images are found"),
            _Check("settings", self._check_settings, "they agree with the CNI, and with Karpenter if it is installed"),
            _Check("quotas", self._check_quotas, "the vCPU quotas cover the limits"),
            _Check("Lambda concurrency", self._check_concurrency, "there is enough for a wave of spot warnings"),
            _Check("audit logging", self._check_audit_logging, "it is on, or not needed"),
            _Check("CreateFleet", self._check_create_fleet, "a dry run succeeds for each pool, with your rights"),
            _Check("webhooks", self._check_webhooks, "none would block a first node"),
            _Check("other autoscalers", self._check_other_autoscalers, "none is running"),
        ]
        if prices.pricing_region(self._eks.aws) is None:
            checks.append(_Check("prices", self._check_prices, ""))
        if self._config.cluster.live_pools:
            checks.append(_Check("live pools", self._check_live_pools, "each is valid"))
        if namespace_rbac.rules_by_namespace(self._config.cluster) and self._joiner and self._uses_roles:
            checks.append(_Check("namespaces", self._check_roles, "Joiner has its Role in each that needs one"))
        return checks

    @property
    def _uses_roles(self) -> bool:
        """Whether the functions' rights in the cluster come from Joiner's roles, and not from an access policy."""
        cluster = self._config.cluster
        return not (cluster.shadow and cluster.deployment.applies_rbac)

    @cached_property
    def _resolved_classes(self) -> dict[str, ResolvedClass]:
        """What each node class's selectors match in the account, by the class's name."""
        min_image_age = self._config.cluster.rollout.min_image_age
        return {
            name: selectors.resolve(self._eks.aws, node_class, self._eks.control_plane, self._now, min_image_age)
            for name, node_class in self._config.classes.items()
        }

    def _check_authentication_mode(self) -> Iterator[Finding]:
        mode = self._eks.description.get("accessConfig", {}).get("authenticationMode", "CONFIG_MAP")
        if mode == "CONFIG_MAP":
            fix = f"{self._update_command} --access-config authenticationMode=API_AND_CONFIG_MAP"
            yield Finding(FAILED, f"it is {mode}, which takes no access entries", fix)

    def _check_endpoint(self) -> Iterator[Finding]:
        """Checks that the functions can reach the API server, from inside the VPC or from outside."""
        network = self._config.cluster.deployment.network
        has_private_endpoint = self._eks.description["resourcesVpcConfig"].get("endpointPrivateAccess")
        if network is None and not self._eks.is_open_to_lambda:
            finding = "the API endpoint is private or has an allow-list, and the functions are in no VPC"
            fix = "set spec.network in the Cluster; joiner init, in an empty folder, works it out"
            yield Finding(FAILED, finding, fix)
        elif network and not (has_private_endpoint or self._eks.is_open_to_lambda):
            fix = f"{self._update_command} --resources-vpc-config endpointPrivateAccess=true"
            yield Finding(WARNING, "the private endpoint is off, so the allow-list has to have the NAT's address", fix)
        if network:
            yield from account_checks.check_network(self._eks, network, self._config.cluster.region)

    def _check_account(self) -> Iterator[Finding]:
        deployed = self._joiner.file_config.cluster.deployment if self._joiner else None
        yield from account_checks.check_existing(self._eks, self._config.cluster, deployed)
        yield from leftovers.check(self._eks, self._config, self._joiner)

    def _check_concurrency(self) -> Iterator[Finding]:
        return account_checks.check_lambda_concurrency(self._eks)

    def _check_prices(self) -> Iterator[Finding]:
        finding = f"{self._eks.aws.region} has no Pricing API, so on-demand prices and hourlyCost limits are estimates"
        yield Finding(WARNING, finding, "limit pools by cpu and memory, and take reported costs as a guide")

    def _check_access(self) -> Iterator[Finding]:
        """Checks that nodes may join and, once Joiner is deployed, that its functions can work in the cluster."""
        yield from self._check_node_access_entries()
        if self._joiner is not None:
            yield from self._check_recent_pass(self._joiner)
            if self._joiner.settings.shadow:
                yield from self._check_unfinished_work(self._joiner)
            if self._uses_roles:
                yield from self._check_cluster_roles()

    def _check_node_access_entries(self) -> Iterator[Finding]:
        deployment = self._config.cluster.deployment
        classes = self._config.classes.values()
        class_by_role = {node_class.role: node_class for node_class in classes if not node_class.instance_profile}
        # The stack creates the access entry for its node role, unless the Cluster says that the entry exists.
        class_with_stack_role = class_by_role.pop(STACK_ROLE, None)
        if class_with_stack_role and deployment.node_role in deployment.access_entries:
            class_by_role[deployment.node_role] = class_with_stack_role
        for role in sorted(class_by_role.keys() - self._eks.node_roles.keys()):
            entry_type = "EC2_WINDOWS" if class_by_role[role].is_windows else "EC2_LINUX"
            fix = f"aws eks create-access-entry --cluster-name {self._eks.name} --type {entry_type}"
            fix += f" --principal-arn ARN_OF_{role}"
            yield Finding(WARNING, f"the node role {role} has no access entry, so it needs to be in aws-auth", fix)

    def _check_recent_pass(self, joiner: Deployed) -> Iterator[Finding]:
        explanations = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
        if joiner.table.pauses().stops_every_write(self._now):
            yield Finding(WARNING, "every write is paused", "joiner resume")
        elif explanations is None or self._now > explanations.at + _MAX_SECONDS_BETWEEN_PASSES:
            yield Finding(FAILED, "consolidate has finished no pass in five minutes", "read its log in CloudWatch")

    def _check_unfinished_work(self, joiner: Deployed) -> Iterator[Finding]:
        state = joiner.table.read()
        if count := len(state.disruptions) + sum(claim.ready_at is None for claim in state.claims):
            finding = f"{count} launch(es) or drain(s) were under way when shadow mode began, and are stuck"
            yield Finding(FAILED, finding, "deploy with mode: active until joiner status shows that they have ended")

    def _check_cluster_roles(self) -> Iterator[Finding]:
        """Checks that the cluster's ClusterRoles have every rule that `joiner rbac` prints."""
        cluster = self._config.cluster
        cluster_roles = self._list("/apis/rbac.authorization.k8s.io/v1/clusterroles")
        applied = {role["metadata"]["name"]: role for role in cluster_roles}
        fix = "joiner rbac clusters/NAME | kubectl apply -f -"
        is_used = {"joiner-live-pools": cluster.live_pools, "joiner-batch": self._has_batch_objects()}
        for document in yaml.safe_load_all(rbac_yaml(cluster.binds_pods, only_reads=cluster.shadow)):
            if document["kind"] != "ClusterRole":
                continue
            name = document["metadata"]["name"]
            is_needed = is_used.get(name, True)
            applied_rules = applied.get(name, {}).get("rules") or ()
            if cluster.shadow and any(set(rule["verbs"]) - set(READ_VERBS) for rule in applied_rules):
                yield Finding(WARNING, f"the ClusterRole {name} allows writes, which shadow mode does not need", fix)
            elif is_needed and any(rule not in applied_rules for rule in document["rules"]):
                yield Finding(FAILED, f"the ClusterRole {name} is missing or outdated", fix)

    def _has_batch_objects(self) -> bool:
        """Whether the cluster has a DeviceClass, or the CRD of ProvisioningRequests or of a PodGroup."""
        transport = self._eks.transport
        kinds = [
            (AUTOSCALING, provisioning_requests.PLURAL),
            *((group, "podgroups") for group in pod_groups.API_GROUPS),
        ]
        if any(discovery.api_root(transport, group, plural) for group, plural in kinds):
            return True
        root = discovery.api_root(transport, resource_claims.GROUP, "deviceclasses")
        return bool(root and self._list(f"{root}/deviceclasses"))

    def _check_settings(self) -> Iterator[Finding]:
        return network_checks.check_settings(self._config, self._eks.addons(), self._eks.control_plane.ipv6)

    def _check_node_classes(self) -> Iterator[Finding]:
        for name, resolved in self._resolved_classes.items():
            if resolved.problem:
                fix = "tag what it should select, or change the selector and deploy"
                yield Finding(FAILED, f"EC2NodeClass {name}: {resolved.problem}", fix)
            for subnet in resolved.subnets:
                if subnet.free_addresses < _FEW_ADDRESSES:
                    finding = f"EC2NodeClass {name}: {subnet.id} has {subnet.free_addresses} free addresses"
                    yield Finding(WARNING, finding, f"select a further subnet in {subnet.zone}")

    def _check_quotas(self) -> Iterator[Finding]:
        for capacity_type, code in _VCPU_QUOTA_CODES.items():
            needed = self._max_vcpus(capacity_type)
            if not needed:
                continue
            response = self._eks.aws.call("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code)
            quota = int(response["Quota"]["Value"])
            if quota < needed:
                finding = f"the {capacity_type} quota is {quota} vCPUs, and the pools may grow to {needed}"
                fix = f"aws service-quotas request-service-quota-increase --service-code ec2 --quota-code {code}"
                yield Finding(WARNING if quota else FAILED, finding, f"{fix} --desired-value {needed}")

    def _max_vcpus(self, capacity_type: str) -> int:
        """Returns the vCPUs to which the pools that allow the capacity type may grow, within the Cluster's limit."""
        millicores = 0
        for pool in self._config.pools:
            requirements = (requirement for requirement in pool.requirements if requirement.key == CAPACITY_TYPE)
            if satisfied(requirements, {CAPACITY_TYPE: capacity_type}):
                millicores += pool.limits.get(CPU, _ASSUMED_MILLICORES)
        return min(millicores, self._config.cluster.limits.get(CPU, millicores)) // 1000

    def _check_audit_logging(self) -> Iterator[Finding]:
        log_setups = self._eks.description.get("logging", {}).get("clusterLogging", ())
        if "audit" not in self._config.cluster.triggers:
            return
        if not any(setup["enabled"] and "audit" in setup["types"] for setup in log_setups):
            fix = self._update_command + """ --logging '{"clusterLogging":[{"types":["audit"],"enabled":true}]}'"""
            yield Finding(FAILED, "triggers has audit, and the cluster's audit log is off", fix)

    def _check_create_fleet(self) -> Iterator[Finding]:
        for pool in self._config.pools:
            resolved = self._resolved_classes
            if resolved[pool.node_class].problem:
                yield Finding(WARNING, f"pool {pool.name}: not tried", "put its node class right first")
            elif problem := dry_run.try_launch(self._eks, self._config, resolved, pool, self._joiner, self._now):
                fix = "check the pool's requirements, your own rights, and any service control policy"
                yield Finding(FAILED, f"pool {pool.name}: {problem}", fix)

    def _check_webhooks(self) -> Iterator[Finding]:
        kube_system_labels = self._eks.kube("GET", "/api/v1/namespaces/kube-system")["metadata"]["labels"]
        for phase in ("validating", "mutating"):
            for configuration in self._list(f"/apis/admissionregistration.k8s.io/v1/{phase}webhookconfigurations"):
                for webhook in configuration.get("webhooks") or ():
                    if blocked := _blocked_while_down(webhook, kube_system_labels):
                        finding = f"{webhook['name']} refuses {blocked} while it has no node to run on"
                        yield Finding(WARNING, finding, "set failurePolicy: Ignore, or leave out nodes and kube-system")

    def _check_other_autoscalers(self) -> Iterator[Finding]:
        """Yields a finding for each other autoscaler, which fails if Joiner could launch nodes for the same pods."""
        active = [pool for pool in self._config.pools if self._config.cluster.mode_of(pool.name) is Mode.ACTIVE]
        for autoscaler in self._eks.other_autoscalers():
            running = f"{autoscaler.description} is running"
            shared = self._pools_shared_with_karpenter() if autoscaler.is_karpenter else []
            if shared:
                fix = "stop it; or give the pool mode: shadow, and deploy"
                yield Finding(FAILED, f"{running}, and both have the pool {', '.join(shared)}", fix)
            elif untainted := [pool.name for pool in active if not pool.taints]:
                finding = f"{running}, so both would launch nodes for the pods of pool {', '.join(untainted)}"
                yield Finding(FAILED, finding, "stop it, or deploy with mode: shadow")
            else:
                reason = "buys only for pools with taints" if active else "is in shadow mode, or is handing back"
                yield Finding(OK, f"{running}, and Joiner {reason}")

    def _pools_shared_with_karpenter(self) -> list[str]:
        """Returns the names of the cluster's NodePools that Joiner also has, in active mode."""
        cluster = self._config.cluster
        configured = {pool.name for pool in self._config.pools}
        shared = []
        for node_pool in karpenter.list_objects(self._eks.transport, karpenter.NODE_POOLS) or ():
            name = node_pool["metadata"]["name"]
            joiner_has_pool = cluster.live_pools or name in configured
            if joiner_has_pool and cluster.mode_of(name) is Mode.ACTIVE:
                shared.append(name)
        return sorted(shared)

    def _check_live_pools(self) -> Iterator[Finding]:
        if self._joiner is None:
            return
        live = bucket.read_live_pools(self._joiner.aws, self._joiner.settings.bucket)
        if not live.is_served:
            yield Finding(WARNING, "the cluster has no NodePool definition", "joiner crds | kubectl create -f -")
        for refusal in live.refusals():
            finding = f"{refusal.kind} {refusal.name}: {refusal.message}"
            yield Finding(WARNING, finding, "put it right, and apply it again")

    def _check_roles(self) -> Iterator[Finding]:
        """Checks Joiner's Role in each namespace in which the Cluster's policies need extra rights."""
        roles = namespace_rbac.list_applied(self._eks.transport)
        applied = {role["metadata"]["namespace"]: role["rules"] for role in roles}
        for namespace, rules in namespace_rbac.rules_by_namespace(self._config.cluster).items():
            applied_rules = applied.get(namespace) or ()
            if any(rule not in applied_rules for rule in rules):
                fix = "create the namespace if need be; then joiner rbac FOLDER | kubectl apply -f -"
                yield Finding(FAILED, f"the Role joiner in {namespace} is missing or outdated", fix)

    def _list(self, path: str) -> list[Json]:
        return list(self._eks.kube("GET", path)["items"])


def run_smoke_test(
    eks: EksCluster, joiner: Deployed, image: str, say: Callable[[str], None]
) -> Iterator[tuple[str, Finding]]:
    """Launches and removes one real node. Yields each step's name and finding, up to the first that fails."""
    try:
        for step, result in smoke_test.SmokeTest(eks, joiner, say).run(image):
            yield f"smoke, {step}", Finding(OK, result)
    except (CommandError, AwsError, KubeError) as error:
        yield "smoke", Finding(FAILED, str(error), "see the checks above, and joiner status for its node")


def _blocked_while_down(webhook: Json, kube_system_labels: dict[str, str]) -> str | None:
    """Returns, in words, what an admission webhook would reject that a first node needs; or None.

    A webhook that runs in the cluster is down whenever the cluster has no node. If it fails closed, it then rejects
    every request that it matches.
    """
    fails_open = webhook.get("failurePolicy") == "Ignore"
    if fails_open or "service" not in webhook["clientConfig"] or webhook.get("objectSelector"):
        return None
    resources = set()
    for rule in webhook.get("rules", ()):
        matches_core_group = {"", "*"} & set(rule["apiGroups"])
        if matches_core_group and set(rule["operations"]) - {"DELETE", "CONNECT"}:
            resources.update(rule["resources"])
    if resources & {"nodes", "*", "*/*"}:
        return "nodes"
    selector = webhook.get("namespaceSelector", {})
    expressions = [
        Requirement(expression["key"], expression["operator"], tuple(expression.get("values", ())))
        for expression in selector.get("matchExpressions", ())
    ]
    matches_kube_system = satisfied((*equal_to(selector.get("matchLabels", {})), *expressions), kube_system_labels)
    return "kube-system's pods" if "pods" in resources and matches_kube_system else None
