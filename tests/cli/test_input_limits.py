"""The limits hold for the input as a whole, and nothing in it can steer the terminal."""

import pytest
from typer.testing import CliRunner

from joiner.manifests import sources, yaml_reader
from joiner_cli.main import app
from tests.documents import as_yaml, deployment, node, node_class, node_pool, pod


@pytest.fixture
def plan(tmp_path):
    def run(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.yaml").write_text(text)
        return CliRunner().invoke(app, ["plan", str(tmp_path)], catch_exceptions=False)

    return run


def assert_refused(result, message):
    assert (result.exit_code, result.output.count(message)) == (1, 1), result.output


def test_pods_are_counted_over_all_workloads(plan):
    assert_refused(plan(*(as_yaml(deployment(name, 90_000)) for name in "abcd")), "limit of 200,000 pods")


def test_the_volumes_of_replicas_are_counted(plan):
    volumes = [{"name": name, "ephemeral": {"volumeClaimTemplate": {}}} for name in "abc"]

    assert_refused(plan(as_yaml(deployment("web", 90_000, volumes=volumes))), "limit of 200,000 volumes")


def test_bytes_are_counted_over_all_files(plan, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_FILE_BYTES", 1000)

    assert_refused(plan(*["#" * 400] * 5), "larger than the limit")


def test_values_are_counted_over_all_files(plan, monkeypatch):
    monkeypatch.setattr(yaml_reader, "MAX_VALUES", 100)

    assert_refused(plan(*(as_yaml(pod(name)) for name in "abcdefgh")), "limit of 100 values")


def test_a_pool_template_that_may_be_too_large_to_store_gets_a_warning(plan):
    pool = node_pool()
    pool["spec"]["template"]["metadata"]["annotations"] = {"example.com/notes": "x" * 100_000}

    result = plan(as_yaml(pool, node_class()))

    assert (result.exit_code, "more than 12,000 bytes" in result.stderr) == (0, True)


@pytest.mark.parametrize("cpu", ["900", "lots"], ids=["in the plan", "in a finding"])
def test_control_characters_are_printed_as_escapes(plan, cpu):
    name = "a\x1b]0;title\x07\x9b2J\u202e"
    odd = pod(name, containers=[{"resources": {"requests": {"cpu": "900", name: cpu}}}])

    result = plan(as_yaml(node_pool(), node_class(), odd, node(name)))

    assert "\\x1b]0;title\\x07" in result.output
    assert set(result.output).isdisjoint("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize("metadata", [{"name": "x\nFleet: $0"}, {"namespace": "x\tFleet: $0"}])
def test_a_name_with_a_tab_or_a_newline_is_refused(plan, metadata):
    result = plan(as_yaml(node_pool(), node_class(), pod("a", metadata=metadata)))

    assert result.exit_code == 1
    assert f"{next(iter(metadata.values()))!r} holds a tab or a newline" in result.stderr


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ({"cpu": "-1"}, "'-1' is not a quantity; it cannot be negative"),
        ({"memory": "7Ei"}, "1048576Gi memory or more"),
    ],
)
def test_an_absurd_request_is_described_as_what_it_is(plan, requests, message):
    assert message in plan(as_yaml(node_pool(), node_class(), pod("a", **requests))).output
