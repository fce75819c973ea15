import json
from pathlib import Path

import yaml

from tests.documents import as_yaml, node_class, node_pool
from tests.manifests.test_dialects import LEGACY

ROOT = Path(__file__).parents[2]


def test_the_projects_own_manifests_pass_strictly(joiner):
    for path in ("clusters/example", "tools/joiner_sandbox/samples"):
        assert (
            joiner(
                "validate", "--strict", ROOT / path, ROOT / "examples/workloads.yaml" if "example" in path else "-"
            ).exit_code
            == 0
        )


def test_strict_makes_a_warning_fail(joiner):
    text = as_yaml(node_pool())

    lenient, strict = joiner("validate", "-", stdin=text), joiner("validate", "--strict", "-", stdin=text)

    assert (lenient.exit_code, strict.exit_code) == (0, 1)
    assert "there is no node class" in strict.stderr


def test_findings_come_as_json_and_name_their_file(joiner):
    Path("pools/nested").mkdir(parents=True)
    Path("pools/nested/a.yml").write_text(as_yaml(node_class(rol="x")))
    Path("pools/README.md").write_text("not a manifest")

    result = joiner("validate", "pools", "-o", "json")

    assert result.exit_code == 1
    assert json.loads(result.stdout) == {
        "valid": False,
        "findings": [
            {
                "severity": "error",
                "file": "pools/nested/a.yml",
                "line": 15,
                "field": "spec.rol",
                "message": "unknown field; did you mean role?",
            }
        ],
    }


def test_convert_prints_v1_alone_on_standard_output(joiner):
    text = as_yaml(*LEGACY["inline provider"])

    as_text, as_json = joiner("convert", "-", stdin=text), joiner("convert", "-", "-o", "json", stdin=text)

    documents = list(yaml.safe_load_all(as_text.stdout))
    assert [each["kind"] for each in documents] == ["EC2NodeClass", "NodePool"]
    assert json.loads(as_json.stdout)["items"] == documents
    assert "AL2023 is used" in as_text.stderr
    assert joiner("validate", "--strict", "-", stdin=as_text.stdout).exit_code == 0


def test_convert_prints_nothing_for_invalid_input(joiner):
    result = joiner("convert", "-", stdin=as_yaml(node_pool(weight=500)))

    assert (result.exit_code, result.stdout) == (1, "")


def test_init_works_with_no_account_to_ask_and_what_it_writes_is_valid(joiner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    written = joiner("init", "my_cluster", "--offline").stdout.split()

    assert written == [
        "clusters/my-cluster/cluster.yaml",
        "clusters/my-cluster/pools.yaml",
        "app.py",
        "cdk.json",
        ".gitignore",
        "requirements.txt",
    ]
    assert joiner("validate", "--strict", "clusters/my-cluster").exit_code == 0
    assert joiner("init", "../up").exit_code == 2
