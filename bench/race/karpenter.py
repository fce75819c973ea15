"""A real Karpenter controller, run against the sandbox."""

import math
import re
import time
import urllib.request
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import yaml

from bench.bench_pool import NODE_CLASS
from bench.race import isolation
from bench.race.manifests import CLUSTER
from bench.race.runs import Job, RaceError
from joiner.aws.clients import Json
from joiner.model.ec2.catalog import ON_DEMAND
from joiner_sandbox import environment
from joiner_sandbox.kube_client import Object, path_of
from joiner_sandbox.processes import ProcessGroup
from joiner_sandbox.sandbox import Sandbox

Prices = Mapping[tuple[str, str], float]  # by instance type and zone

_NAME = "karpenter"
_METRICS_PORT = 8080  # free, as the run has its network namespace to itself
_START_SECONDS = 180
_PRICE = r'offering_price_estimate\{capacity_type="on-demand",instance_type="(.*?)",zone="(.*?)"\} (\S+)'
# Single-node consolidation is the last method that a search tries.
_SEARCHES = r'decision_evaluation_duration_seconds_count\{consolidation_type="single".*\} (\S+)'


class Karpenter:
    def __init__(self, box: Sandbox, job: Job, pool: Object) -> None:
        self._box, self._job, self._pool = box, job, pool
        self._group: ProcessGroup | None = None
        self._is_installed = False

    @property
    def is_running(self) -> bool:
        return self._group is not None

    def start(self, holds_lease: bool = False) -> None:
        """Starts the controller, and waits until it has its prices. It has no pool until `give_pool`."""
        isolation.require_loopback_only()
        is_first_start = not self._is_installed
        if is_first_start:
            self._install()
        settings = {
            "KUBECONFIG": str(self._box.plane.kubeconfig),
            "CLUSTER_NAME": CLUSTER,
            "METRICS_PORT": str(_METRICS_PORT),
            "DISABLE_LEADER_ELECTION": str(not holds_lease).lower(),
            "LEADER_ELECTION_NAMESPACE": "kube-system",
            "LOG_LEVEL": "debug",
        }
        self._group = ProcessGroup(environment.variables(self._box.server.url, self._box.region) | settings)
        self._group.spawn(_NAME, Path(self._job.controller), [])
        log = self._group.folder / f"{_NAME}.log"
        # Only its log tells. With a node class any sooner, it could cache offerings at its built-in prices.
        self._await("fetch its prices", lambda: b"updated on-demand pricing" in log.read_bytes())
        if is_first_start:
            self._box.kube.create(NODE_CLASS)
        self._await("accept the EC2NodeClass", lambda: self._has_condition(NODE_CLASS, "Ready"))

    def give_pool(self) -> None:
        """Creates the NodePool, and then touches a pod. Karpenter would otherwise look at pods only within 10 s."""
        kube = self._box.kube
        kube.create(self._pool)
        self._await("accept the NodePool", lambda: self._has_condition(self._pool, "Ready"))
        for pod in kube.items("/api/v1/pods?limit=1"):
            path = f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}"
            kube.patch(path, {"metadata": {"annotations": {"race": "started"}}})

    def stop(self) -> None:
        if self._group:
            with self._job.file(".karpenter.log").open("ab") as kept:
                kept.write((self._group.folder / f"{_NAME}.log").read_bytes())
            self._group.close()
            self._group = None

    def check(self) -> None:
        if self._group and self._group.exited():
            raise RaceError(f"Karpenter has exited:\n{self._group.log_tail(_NAME)}")

    def searches(self) -> int:
        """Returns how many searches for a consolidation have finished."""
        return round(sum(map(float, re.findall(_SEARCHES, _metrics()))))

    def search_again(self) -> None:
        """Edits the pool to no effect, which makes Karpenter search now and not in up to five minutes."""
        path = path_of(self._pool)
        generation = self._box.kube.get(path)["metadata"]["generation"]
        self._box.kube.patch(path, {"spec": {"weight": 1 + generation % 2}})

    def check_prices(self) -> None:
        """Raises RaceError unless Karpenter's own metrics show just the mock EC2's offerings, at the same prices."""
        self._await("publish its prices", lambda: prices_in(_metrics()))  # it does so once a minute
        catalog = self._box.account.catalog
        offered = {
            (name, zone): catalog.price(name, zone, ON_DEMAND) for name in catalog.types for zone in catalog.zones
        }
        if difference := price_difference(prices_in(_metrics()), offered):
            raise RaceError(difference)

    def _install(self) -> None:
        """Applies the CRDs, and adds to the mock account what Karpenter needs and Joiner does not."""
        box = self._box
        for definition in definitions(Path(self._job.crds)):
            box.kube.create(definition)
            self._await("get its CRDs", partial(self._has_condition, definition, "Established"))

        def get_parameter(request: Json) -> Json:
            return {"Parameter": box.account.images.get_parameters({"Names": [request["Name"]]})["Parameters"][0]}

        def get_products(request: Json) -> Json:
            """Karpenter keeps its built-in prices if its query for metal finds nothing, so that gets the others."""
            not_metal = [{"Field": "productFamily", "Value": "Compute Instance"}]
            return box.account.catalog.get_products(request | {"Filters": not_metal})

        box.server.handlers["AmazonSSM.GetParameter"] = get_parameter
        box.server.handlers["AWSPriceListService.GetProducts"] = get_products
        role = box.config.classes["default"].role
        box.aws.call("iam", "create_role", RoleName=role, AssumeRolePolicyDocument="{}")
        self._is_installed = True

    def _has_condition(self, document: Object, kind: str) -> bool:
        conditions = self._box.kube.get(path_of(document)).get("status", {}).get("conditions") or ()
        return any(each["type"] == kind and each["status"] == "True" for each in conditions)

    def _await(self, what: str, is_done: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_done():
            self.check()
            if time.monotonic() > deadline:
                raise RaceError(f"Karpenter did not {what} within {_START_SECONDS} s")
            time.sleep(0.2)


def definitions(folder: Path) -> list[Object]:
    """Returns the CustomResourceDefinitions in the folder's YAML files, or raises RaceError."""
    if not folder.is_dir():
        raise RaceError(f"CRDS: there is no folder {folder}")
    found = []
    for path in sorted(folder.glob("*.yaml")):
        try:
            documents = list(yaml.safe_load_all(path.read_bytes()))
        except (OSError, yaml.YAMLError) as error:
            raise RaceError(f"CRDS: cannot read {path}: {error}") from None
        found += [
            each for each in documents if isinstance(each, dict) and each.get("kind") == "CustomResourceDefinition"
        ]
    names = {each.get("metadata", {}).get("name") for each in found}
    if missing := {"nodepools.karpenter.sh", "nodeclaims.karpenter.sh", "ec2nodeclasses.karpenter.k8s.aws"} - names:
        raise RaceError(f"CRDS: no *.yaml file in {folder} defines {', '.join(sorted(missing))}")
    return found


def prices_in(metrics: str) -> Prices:
    return {(name, zone): float(price) for name, zone, price in re.findall(_PRICE, metrics)}


def price_difference(seen: Prices, offered: Prices) -> str | None:
    """Returns a message about the first offering on which Karpenter and EC2 disagree, if there is one."""
    for key in sorted({*seen, *offered}):
        if key not in seen or key not in offered or not math.isclose(seen[key], offered[key], rel_tol=1e-6):
            return (
                f"Karpenter has other prices than the mock EC2: for {' in '.join(key)} it has "
                f"{seen.get(key, 'none')}, and EC2 has {offered.get(key, 'none')}"
            )
    return None


def _metrics() -> str:
    with urllib.request.urlopen(f"http://{environment.LOOPBACK}:{_METRICS_PORT}/metrics", timeout=60) as page:
        return str(page.read().decode())
