"""The real kube-scheduler allocates resource claims on the nodes that Joiner buys for them, with no help."""

import random

import pytest

from joiner_sandbox.control_plane import SERVES_DRA
from tests import batch as b
from tests import documents as d
from tests.batch import attribute, devices, memory_at_least
from tests.conformance.test_conformance import LOOP_SEEDS

pytestmark = pytest.mark.skipif(not SERVES_DRA, reason="resource.k8s.io/v1 came with Kubernetes 1.34")

SELECTORS = (
    "true",
    memory_at_least("16Gi"),
    memory_at_least("40Gi"),
    attribute("architecture", ' == "Ampere"'),
    attribute("cudaComputeCapability", '.isGreaterThan(semver("8.5.0"))'),
    attribute("productName", ".lowerAscii().matches('t4|l40s')"),
    'cel.bind(gpu, device.capacity["gpu.nvidia.com"], gpu.memory.isLessThan(quantity("30G")))',
)
IMPOSSIBLE = (devices(memory_at_least("1Ti")), devices(count=9), devices(attribute("architecture", ' == "Pascal"')))


def workloads(seed):
    """Yields documents for some Deployments that can run, named can-N, and for one that cannot."""
    draw = random.Random(seed)

    def gpus():
        return devices(draw.choice(SELECTORS), count=draw.choice([1, 1, 1, 2, 4]))

    kinds = {
        "gpus": lambda: [gpus()],
        "first-available": lambda: [[draw.choice([*IMPOSSIBLE, gpus()]), gpus()]],
        "efa": lambda: [devices(draw.choice(SELECTORS)), devices(device_class=b.EFA)],
        "all": lambda: [devices(draw.choice(SELECTORS), allocationMode="All")],
        "shared": lambda: [gpus()],
    }
    for number, kind in enumerate(["gpus", *draw.sample(list(kinds), 3)]):
        name = f"can-{number}-{kind}"
        make, use = (b.claim, b.sharing) if kind == "shared" else (b.claim_template, b.from_template)
        yield make(name, *kinds[kind]())
        # Pods that share a claim are small, so that whichever node the scheduler picks for the first has room for all.
        cpu = "50m" if kind == "shared" else draw.choice(["500m", "2", "6"])
        yield d.deployment(name, draw.randint(1, 3) + (kind == "shared"), cpu, **use(name))
    yield b.claim_template("cannot", draw.choice(IMPOSSIBLE))
    yield d.deployment("cannot", 1, **b.from_template("cannot"))


@pytest.mark.parametrize("seed", LOOP_SEEDS)
def test_every_claim_that_a_type_can_meet_is_allocated_and_no_node_is_bought_in_vain(loop, seed):
    documents = list(workloads(seed))
    wanted = sum(each["spec"]["replicas"] for each in documents if each["kind"] == "Deployment") - 1
    loop.start(d.cluster(placement=("scheduler", "bind")[seed // 10 % 2]), b.pool(), types=b.TYPES)
    loop.submit(b.device_class(b.NVIDIA), b.device_class(b.EFA), *documents, pending=wanted + 1)

    loop.minutes_until(lambda: len(loop.running()) == wanted, most=6)

    claims = loop.kube.items("/apis/resource.k8s.io/v1/resourceclaims")
    unallocated = [each["metadata"]["name"] for each in claims if "allocation" not in each["status"]]
    assert [name.partition("-")[0] for name in unallocated] == ["cannot"]
    launched = len(loop.launched())
    loop.clock.jump(3600)
    loop.box.tick("provision", "provision")
    assert (len(loop.launched()), loop.lambdas.logs("Launch served no pod")) == (launched, [])
    assert {event["involvedObject"]["name"].partition("-")[0] for event in loop.events("FailedScheduling")} == {
        "cannot"
    }
