"""`joiner doctor`: what would keep Joiner from working, and the fix for each. It uses the caller's own rights."""

from collections.abc import Callable, Iterator
from functools import cached_property

import yaml

from joiner.aws import selectors
from joiner.aws.clients import AwsError, Json
from joiner.kube import karpenter, namespace_rbac
from joiner.kube.transport import KubeError
from joiner.model.config.cluster import Config, Mode
from joiner.model.config.node_class import STACK_ROLE, ResolvedClass
from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.labels import CAPACITY_TYPE
from joiner.model.k8s.quantities import CPU
from joiner.model.k8s.requirements import Requirement, equal_to, satisfied
from joiner.state import bucket
from joiner.workflows.setup import rbac_yaml
from joiner_cli import account_checks, smoke_test
from joiner_cli.account_checks import FAILED, OK, WARNING, Finding
from joiner_cli.deployed import Deployed
from joiner_cli.survey import Survey

_QUOTAS = {ON_DEMAND: "L-1216C47A", SPOT: "L-34B43A08"}  # vCPUs of the standard families
_FEW_ADDRESSES = 64
_SILENT_SECONDS = 300


class Doctor:
    """Each check yields its faults. `joiner` is None before the first deploy."""

    def __init__(self, survey: Survey, config: Config, joiner: Deployed | None, now: float) -> None:
        self._survey, self._config, self._joiner, self._now = survey, config, joiner, now
        self._update = f"aws eks update-cluster-config --name {survey.name}"

    def examine(self) -> Iterator[tuple[str, Finding]]:
        checks: dict[str, tuple[Callable[[], Iterator[Finding]], str]] = {
            "authentication mode": (self._authentication, "the cluster takes access entries"),
            "endpoint": (self._endpoint, "the functions have a way to the API server"),
            "account": (self._account, "what the Cluster names exists"),
            "access": (self._access, "Joiner and its nodes are admitted, as far as it is deployed"),
            "node classes": (self._classes, "subnets, security groups and images are found"),
            "quotas": (self._quotas, "the vCPU quotas cover the limits"),
            "audit logging": (self._audit, "it is on, or not needed"),
            "CreateFleet": (self._dry_run, "a dry run succeeds for each pool, with your rights"),
            "webhooks": (self._webhooks, "none would block a first node"),
            "other autoscalers": (self._rivals, "none is running"),
        }
        if self._config.cluster.live_pools:
            checks["live pools"] = self._live_pools, "each is valid"
        if namespace_rbac.rules_by_namespace(self._config.cluster) and self._joiner:
            checks["namespaces"] = self._grants, "Joiner has its Role in each that needs one"
        for name, (check, when_well) in checks.items():
            try:
                findings = list(check()) or [Finding(OK, when_well)]
            except (AwsError, KubeError) as error:
                advice = "run it with credentials that may read this, from a network that reaches the API server"
                findings = [Finding(WARNING, f"not checked: {error}", advice)]
            yield from ((name, each) for each in findings)

    @cached_property
    def _resolved(self) -> dict[str, ResolvedClass]:
        survey, age = self._survey, self._config.cluster.rollout.min_image_age
        return {
            n: selectors.resolve(survey.aws, c, survey.plane, self._now, age) for n, c in self._config.classes.items()
        }

    def _authentication(self) -> Iterator[Finding]:
        if (
            mode := self._survey.cluster.get("accessConfig", {}).get("authenticationMode", "CONFIG_MAP")
        ) == "CONFIG_MAP":
            fix = f"{self._update} --access-config authenticationMode=API_AND_CONFIG_MAP"
            yield Finding(FAILED, f"it is {mode}, which takes no access entries", fix)

    def _endpoint(self) -> Iterator[Finding]:
        network, own = self._config.cluster.deployment.network, self._survey.cluster["resourcesVpcConfig"]
        if network is None and not self._survey.is_open_to_lambda:
            fix = "set spec.network in the Cluster; joiner init, in an empty folder, works it out"
            yield Finding(
                FAILED, "the API endpoint is private or has an allow-list, and the functions are in no VPC", fix
            )
        elif network and not (own.get("endpointPrivateAccess") or self._survey.is_open_to_lambda):
            fix = f"{self._update} --resources-vpc-config endpointPrivateAccess=true"
            yield Finding(WARNING, "the private endpoint is off, so the allow-list has to have the NAT's address", fix)
        if network:
            yield from account_checks.network(self._survey, network)

    def _account(self) -> Iterator[Finding]:
        return account_checks.existing(self._survey, self._config.cluster, is_deployed=self._joiner is not None)

    def _access(self) -> Iterator[Finding]:
        deployment, name = self._config.cluster.deployment, self._survey.name
        roles = {each.role: each for each in self._config.classes.values() if not each.instance_profile}
        if (stacks := roles.pop(STACK_ROLE, None)) and deployment.node_role in deployment.access_entries:
            roles[deployment.node_role] = stacks
        for role in sorted(roles.keys() - self._survey.node_roles.keys()):
            kind = "EC2_WINDOWS" if roles[role].is_windows else "EC2_LINUX"
            fix = f"aws eks create-access-entry --cluster-name {name} --type {kind} --principal-arn ARN_OF_{role}"
            yield Finding(WARNING, f"the node role {role} has no access entry, so it needs to be in aws-auth", fix)
        if self._joiner is None:
            return
        last = bucket.read_explanations(self._joiner.aws, self._joiner.settings.bucket)
        if self._joiner.table.pauses().stops_every_write(self._now):
            yield Finding(WARNING, "every write is paused", "joiner resume")
        elif last is None or self._now > last.at + _SILENT_SECONDS:
            yield Finding(FAILED, "consolidate has finished no pass in five minutes", "read its log in CloudWatch")
        applied = {
            each["metadata"]["name"]: each for each in self._list("/apis/rbac.authorization.k8s.io/v1/clusterroles")
        }
        for wanted in (each for each in yaml.safe_load_all(rbac_yaml()) if each["kind"] == "ClusterRole"):
            role = wanted["metadata"]["name"]
            is_needed = role != "joiner-live-pools" or self._config.cluster.live_pools
            if is_needed and any(rule not in (applied.get(role, {}).get("rules") or ()) for rule in wanted["rules"]):
                yield Finding(
                    FAILED, f"the ClusterRole {role} is missing or outdated", "joiner rbac | kubectl apply -f -"
                )

    def _classes(self) -> Iterator[Finding]:
        for name, resolved in self._resolved.items():
            if resolved.problem:
                fix = "tag what it should select, or change the selector and deploy"
                yield Finding(FAILED, f"EC2NodeClass {name}: {resolved.problem}", fix)
            for subnet in (each for each in resolved.subnets if each.free_addresses < _FEW_ADDRESSES):
                fix = f"select a further subnet in {subnet.zone}"
                yield Finding(
                    WARNING, f"EC2NodeClass {name}: {subnet.id} has {subnet.free_addresses} free addresses", fix
                )

    def _quotas(self) -> Iterator[Finding]:
        for market, code in _QUOTAS.items():
            pools = [
                pool
                for pool in self._config.pools
                if satisfied((each for each in pool.requirements if each.key == CAPACITY_TYPE), {CAPACITY_TYPE: market})
            ]
            wanted = sum(pool.limits.get(CPU, 32_000) for pool in pools)
            if wanted := min(wanted, self._config.cluster.limits.get(CPU, wanted)) // 1000:
                quota = self._survey.aws.call("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code)
                if (value := int(quota["Quota"]["Value"])) < wanted:
                    fix = f"aws service-quotas request-service-quota-increase --service-code ec2 --quota-code {code}"
                    finding = f"the {market} quota is {value} vCPUs, and the pools may grow to {wanted}"
                    yield Finding(WARNING if value else FAILED, finding, f"{fix} --desired-value {wanted}")

    def _audit(self) -> Iterator[Finding]:
        logs = self._survey.cluster.get("logging", {}).get("clusterLogging", ())
        if "audit" in self._config.cluster.triggers and not any(e["enabled"] and "audit" in e["types"] for e in logs):
            fix = f"""{self._update} --logging '{{"clusterLogging":[{{"types":["audit"],"enabled":true}}]}}'"""
            yield Finding(FAILED, "triggers has audit, and the cluster's audit log is off", fix)

    def _dry_run(self) -> Iterator[Finding]:
        for pool in self._config.pools:
            if self._resolved[pool.node_class].problem:
                yield Finding(WARNING, f"pool {pool.name}: not tried", "put its node class right first")
            elif fault := smoke_test.dry_run(self._survey, self._config, self._resolved, pool, self._joiner, self._now):
                fix = "check the pool's requirements, your own rights, and any service control policy"
                yield Finding(FAILED, f"pool {pool.name}: {fault}", fix)

    def _webhooks(self) -> Iterator[Finding]:
        system = self._survey.kube("GET", "/api/v1/namespaces/kube-system")["metadata"]["labels"]
        for kind in ("validating", "mutating"):
            for each in self._list(f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations"):
                for hook in each.get("webhooks") or ():
                    if blocked := _blocked_by(hook, system):
                        finding = f"{hook['name']} refuses {blocked} while it has no node to run on"
                        yield Finding(WARNING, finding, "set failurePolicy: Ignore, or leave out nodes and kube-system")

    def _rivals(self) -> Iterator[Finding]:
        cluster = self._config.cluster
        active = [pool for pool in self._config.pools if cluster.mode_of(pool.name) is Mode.ACTIVE]
        for rival in self._survey.rivals():
            theirs = karpenter.listed(self._survey.transport, karpenter.NODE_POOLS) if "karpenter" in rival else None
            names = (each["metadata"]["name"] for each in theirs or ())
            known = (name for name in names if cluster.live_pools or name in (pool.name for pool in active))
            shared = sorted(name for name in known if cluster.mode_of(name) is Mode.ACTIVE)
            if shared:
                fix = "stop it; or give the pool mode: shadow, and deploy"
                yield Finding(FAILED, f"{rival} is running, and both have the pool {', '.join(shared)}", fix)
            elif open_to_all := [pool.name for pool in active if not pool.taints]:
                finding = f"{rival} is running, so both would buy nodes for the pods of pool {', '.join(open_to_all)}"
                yield Finding(FAILED, finding, "stop it, or deploy with mode: shadow")
            else:
                own = "buys only for pools with taints" if active else "is in shadow mode, or is handing back"
                yield Finding(OK, f"{rival} is running, and Joiner {own}")

    def _live_pools(self) -> Iterator[Finding]:
        if self._joiner is None:
            return
        live = bucket.read_live(self._joiner.aws, self._joiner.settings.bucket)
        if not live.is_served:
            yield Finding(WARNING, "the cluster has no NodePool definition", "joiner crds | kubectl create -f -")
        faults = {f"NodePool {name}": each.fault for name, each in live.pools.items()}
        for name, fault in (
            faults | {f"EC2NodeClass {name}": each.fault for name, each in live.classes.items()}
        ).items():
            if fault:
                yield Finding(WARNING, f"{name}: {fault.message}", "put it right, and apply it again")

    def _grants(self) -> Iterator[Finding]:
        applied = {
            each["metadata"]["namespace"]: each["rules"] for each in namespace_rbac.applied(self._survey.transport)
        }
        for namespace, rules in namespace_rbac.rules_by_namespace(self._config.cluster).items():
            if any(rule not in (applied.get(namespace) or ()) for rule in rules):
                fix = "create the namespace if need be; then joiner rbac FOLDER | kubectl apply -f -"
                yield Finding(FAILED, f"the Role joiner in {namespace} is missing or outdated", fix)

    def _list(self, path: str) -> list[Json]:
        return list(self._survey.kube("GET", path)["items"])


def _blocked_by(hook: Json, system_labels: dict[str, str]) -> str | None:
    """A webhook that runs in the cluster and fails closed is down whenever the cluster has no node."""
    if hook.get("failurePolicy") == "Ignore" or "service" not in hook["clientConfig"] or hook.get("objectSelector"):
        return None
    core = (
        r
        for r in hook.get("rules", ())
        if {"", "*"} & set(r["apiGroups"]) and set(r["operations"]) - {"DELETE", "CONNECT"}
    )
    resources = {name for rule in core for name in rule["resources"]}
    if resources & {"nodes", "*", "*/*"}:
        return "nodes"
    selector = hook.get("namespaceSelector", {})
    terms = [
        Requirement(e["key"], e["operator"], tuple(e.get("values", ()))) for e in selector.get("matchExpressions", ())
    ]
    is_covered = satisfied((*equal_to(selector.get("matchLabels", {})), *terms), system_labels)
    return "kube-system's pods" if "pods" in resources and is_covered else None
