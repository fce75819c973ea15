"""CEL selectors, as Kubernetes' and the drivers' documentation write them."""

import pytest

from joiner.model.ec2.dra_devices import predicted_devices
from joiner.planning.dra.cel import UnsupportedSelectorError, evaluate
from tests.batch import attribute, memory_at_least
from tests.documents import all_types


def gpu_of(instance_type):
    return predicted_devices(all_types()[instance_type])["gpu.nvidia.com"][0]


@pytest.mark.parametrize(
    ("expression", "matches"),
    [
        (memory_at_least("40Gi"), True),
        (memory_at_least("40961Mi"), False),
        ('device.capacity["gpu.nvidia.com"].memory == quantity("40960Mi")', True),
        ('device.capacity["gpu.nvidia.com"].memory.isGreaterThan(quantity("40G"))', True),
        ('device.capacity["gpu.nvidia.com"].memory.isLessThan(quantity("4e10"))', False),
        (attribute("cudaComputeCapability", '.compareTo(semver("8.0.0")) == 0'), True),
        (attribute("cudaComputeCapability", '.isGreaterThan(semver("8.0.0-rc.1"))'), True),
        (attribute("cudaComputeCapability", '.isLessThan(semver("10.0.0"))'), True),
        (attribute("cudaComputeCapability", ".major() >= 9"), False),
        (attribute("productName", ".lowerAscii().matches('^.*a100.*$')"), True),
        (attribute("architecture", ' in ["Hopper", "Blackwell"]'), False),
        ('["A100", "H100"].exists(model, device.attributes["gpu.nvidia.com"].productName.contains(model))', True),
        ('cel.bind(gpu, device.attributes["gpu.nvidia.com"], gpu.type == "gpu" && gpu.brand == "Nvidia")', True),
        ('has(device.attributes["gpu.nvidia.com"].profile)', False),
        ('"rdma" in device.attributes["dra.net"]', False),
        ('device.driver == "dra.net" && device.attributes["dra.net"].rdma', False),
    ],
)
def test_a_selector_on_an_a100(expression, matches):
    assert evaluate(expression, gpu_of("p4d.24xlarge")) is matches


@pytest.mark.parametrize(
    ("instance_type", "product"),
    [
        ("g4dn.xlarge", "Tesla T4"),
        ("g6f.large", "NVIDIA L4-3Q"),
        ("gr6f.4xlarge", "NVIDIA L4-12Q"),
        ("p3dn.24xlarge", "Tesla V100-SXM2-32GB"),
        ("p4de.24xlarge", "NVIDIA A100-SXM4-80GB"),
    ],
)
def test_the_product_name_is_the_drivers(instance_type, product):
    assert evaluate(attribute("productName", f' == "{product}"'), gpu_of(instance_type)) is True


def test_an_h100_has_less_memory_than_ec2_lists():
    assert evaluate(memory_at_least("80Gi"), gpu_of("p5.48xlarge")) is False


def test_a_missing_attribute_is_an_error_that_names_it():
    assert "driverVersion" in evaluate(attribute("driverVersion", ".major() > 500"), gpu_of("g5.xlarge"))


def doubling(first, twice, depth=40):
    inner = f"v{depth} == v{depth}"
    for level in range(depth, 0, -1):
        inner = f"cel.bind(v{level}, {twice.format(f'v{level - 1}')}, {inner})"
    return f"cel.bind(v0, {first}, {inner})"


TEN = str(list(range(10)))


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        (f"{TEN}.all(a, {TEN}.all(b, {TEN}.all(c, {TEN}.all(d, a + b + c + d >= 0))))", "cost limit"),
        (doubling("'0123456789'", "{0} + {0}", 25), "cost limit"),
        (doubling("[1]", "[{0}, {0}]", 25), "cost limit"),
        ("(" * 2000 + "true" + ")" * 2000, "cost limit|RecursionError"),
        ('device.attributes["gpu.nvidia.com"].?profile.orValue("") == ""', "cannot parse it at line 1, column 37"),
        (attribute("productName", ".replace('a', 'b') == ''"), r"calls replace\(\)"),
        (attribute("uuid", " == 'GPU-1'"), "reads uuid"),
        ("[1].all(true)", "fails with"),
    ],
    ids=range(8),
)
def test_a_selector_that_cannot_be_evaluated_says_why(expression, why):
    with pytest.raises(UnsupportedSelectorError, match=why):
        evaluate(expression, gpu_of("g5.xlarge"))
