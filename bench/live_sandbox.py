"""The sandbox in real time, offering a BenchPool's instance types at its prices."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from bench.bench_pool import DAEMON_SETS, BenchPool
from joiner.kube.api import KubeApi
from joiner.model.config.cluster import Config
from joiner_sandbox import sandbox
from joiner_sandbox.kube_client import Object

_TIMEOUT_SECONDS = 900


@contextlib.contextmanager
def running(bench_pool: BenchPool) -> Iterator[sandbox.Sandbox]:
    config = bench_pool.manifests.config
    with sandbox.running() as box:
        install(box, bench_pool, config)
        box.tick("consolidate")  # which fetches the catalogue
        yield box


def install(box: sandbox.Sandbox, bench_pool: BenchPool, config: Config) -> None:
    """Deploys `config` into an account with the pool's types and prices, and creates the DaemonSets."""
    box.install(config, bench_pool.catalog.types)
    box.account.catalog.on_demand = bench_pool.catalog.on_demand
    create(box, DAEMON_SETS)


def create(box: sandbox.Sandbox, objects: Iterable[Object]) -> None:
    """Creates the objects in parallel, so only nearly in order."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: box.kube.create(each)["kind"], objects))


def api(box: sandbox.Sandbox) -> KubeApi:
    return KubeApi(box.kube.transport)


def wait(condition: Callable[[], object], step: float = 0.5) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the sandbox did not settle")
        time.sleep(step)


def pod(name: str, millicores: int, memory: int, **spec: object) -> Object:
    resources = {"requests": {"cpu": f"{millicores}m", "memory": str(memory)}}
    container = {"name": "app", "image": "pause", "resources": resources}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [container], **spec}}


def like_a_service(bare: Object, app: str) -> Object:
    """Adds the settings, probes and mounts that make a real pod slow to read, and that Joiner has no use for."""
    own: Object = msgspec.json.decode(msgspec.json.encode(bare))
    probe = {"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10}
    own["metadata"]["labels"] = {"app": app, "pod-template-hash": "7d9f8b6c54", "team": "payments", "tier": "backend"}
    own["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "checksum/config": "0123456789abcdef" * 4}
    own["spec"]["volumes"] = [{"name": "config", "configMap": {"name": app}}]
    own["spec"]["containers"][0] |= {
        "env": [{"name": f"SETTING_{number}", "value": f"a-value-of-some-length-{number}"} for number in range(12)],
        "ports": [{"name": "http", "containerPort": 8080}],
        "livenessProbe": probe,
        "readinessProbe": probe,
        "volumeMounts": [{"name": "config", "mountPath": "/etc/config"}],
    }
    return own
