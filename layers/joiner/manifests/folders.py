"""Parses the input's files, and passes over what a repository keeps beside its manifests.

That is Helm's values and charts, IAM policies and the like. Joiner does not render a chart or a Kustomization, so it
says where rendering would give other objects.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from joiner.manifests import yaml_reader
from joiner.manifests.findings import Findings, Place, Severity, closest_match
from joiner.manifests.sources import KUSTOMIZATION_NAMES
from joiner.manifests.tree import Map, Seq

_Parsed = list[tuple[Place, Any]]  # one file's documents

_HEADER_FIELDS = ("apiVersion", "kind", "metadata", "spec")
_HEADER_LINE = re.compile(r'^(?:apiVersion|spec) *:|"apiVersion" *:', re.MULTILINE)
_PLANNED_KINDS = ("NodePool", "EC2NodeClass", "Deployment", "StatefulSet", "DaemonSet", "Job", "Rollout")
_PLANNED_KIND_LINE = re.compile(rf"^kind: *[\"']?({'|'.join(_PLANNED_KINDS)})\b", re.MULTILINE)
_KUSTOMIZE_GROUP = "kustomize.config.k8s.io/"
_LISTING_FIELDS = ("resources", "bases")
# The fields of a Kustomization that change none of the objects that Joiner reads.
_HARMLESS_FIELDS = {*_HEADER_FIELDS, *_LISTING_FIELDS, "sortOptions", "buildMetadata", "generatorOptions"}
_HARMLESS_FIELDS |= {"configMapGenerator", "secretGenerator"}


def parse_all(files: Iterable[tuple[str, str]], named: Collection[str], findings: Findings) -> _Parsed:
    """Returns the documents of the files, given as names and texts, until they hold too many values.

    Only a file that was found in a folder is passed over. One that is `named` in the command has to be a manifest.
    """
    counts = yaml_reader.ValueCounts()
    documents_by_file: dict[str, _Parsed] = {}
    for name, text in files:
        if name not in named and _is_chart_template(Path(name), text):
            _report_template(name, text, findings)
            continue
        own_findings = Findings()
        documents = list(yaml_reader.parse(name, text, own_findings, counts))
        is_too_large = counts.written > yaml_reader.MAX_VALUES
        if name in named or is_too_large or _holds_objects(name, text, documents, own_findings):
            documents_by_file[name] = documents
            findings.extend(own_findings)
        else:
            findings.note(Place(name), "skipped, as it holds no Kubernetes object")
        if is_too_large:
            break
    return list(_without_patches(documents_by_file, findings))


def _is_chart_template(path: Path, text: str) -> bool:
    charts = (folder.parent for folder in path.absolute().parents if folder.name == "templates")
    return "{{" in text and any((chart / "Chart.yaml").exists() for chart in charts)


def _report_template(name: str, text: str, findings: Findings) -> None:
    if kind := _PLANNED_KIND_LINE.search(text):
        fix = "render the chart first: helm template CHART | joiner plan -"
        findings.warning(Place(name), f"is a Helm template, so its {kind[1]} is left out; {fix}")
    else:
        findings.note(Place(name), "skipped, as it is a Helm template")


def _holds_objects(name: str, text: str, documents: _Parsed, own_findings: Findings) -> bool:
    """Whether the file is meant as a manifest, even if it has faults. Skipping such a file could remove a pool."""
    if Path(name).name == "Chart.yaml":
        return False
    if own_findings.count(Severity.ERROR) and _HEADER_LINE.search(text):
        return True
    is_blank = not documents and not own_findings.count(Severity.ERROR)
    return is_blank or any(_is_kustomization(place, value) or _may_be_object(value) for place, value in documents)


def _may_be_object(value: Any) -> bool:
    """Whether the value has two of an object's top-level fields, however they are spelt. Helm values may have one."""
    if isinstance(value, Seq):
        return any(_may_be_object(item) for item in value.maps())
    if not isinstance(value, Map):
        return True  # bare text is more likely a damaged manifest than another tool's file
    return "spec" in value or sum(bool(closest_match(field, value, cutoff=0.85)) for field in _HEADER_FIELDS) >= 2


def _is_kustomization(place: Place, value: Any) -> bool:
    if not isinstance(value, Map):
        return False
    has_no_header = "apiVersion" not in value and Path(place.file).name in KUSTOMIZATION_NAMES
    return has_no_header or value.text("apiVersion").startswith(_KUSTOMIZE_GROUP)


def _without_patches(documents_by_file: dict[str, _Parsed], findings: Findings) -> Iterator[tuple[Place, Any]]:
    """Yields the documents, except those of a Kustomization's patch files, which are not whole objects."""
    files = {Path(os.path.abspath(name)) for name in documents_by_file}
    patched_by: dict[Path, str] = {}  # each patch file's folder
    listed: set[Path] = set()
    listing_folders: set[str] = set()
    for name, documents in documents_by_file.items():
        for kustomization in (value for place, value in documents if _is_kustomization(place, value)):
            folder = os.path.dirname(name) or "."
            _check_kustomization(kustomization, folder, files, findings)
            patched_by |= {_path_in(folder, patch): folder for patch in _patch_files(kustomization)}
            if resources := [resource for field in _LISTING_FIELDS for resource in kustomization.seq(field)]:
                listed |= {_path_in(folder, str(resource)) for resource in resources}
                listing_folders.add(folder)

    for name, documents in documents_by_file.items():
        if folder := patched_by.get(Path(os.path.abspath(name)), ""):
            findings.deploy_error(Place(name), f"is a Kustomize patch, which is not applied; {_render_first(folder)}")
            continue
        folder = os.path.dirname(name) or "."
        is_planned = any(isinstance(value, Map) and value.text("kind") in _PLANNED_KINDS for _, value in documents)
        if is_planned and folder in listing_folders and Path(os.path.abspath(name)) not in listed:
            message = "is read, though its folder's Kustomization does not list it"
            findings.warning(Place(name), f"{message}; {_render_first(folder)}")
        for place, value in documents:
            if _is_kustomization(place, value) and not ("apiVersion" in value and "kind" in value):
                findings.note(Place(name), "skipped, as it is a Kustomization")
            else:
                yield place, value


def _check_kustomization(kustomization: Map, folder: str, files: set[Path], findings: Findings) -> None:
    """Warns if rendering the Kustomization would change the objects, or add some that are not in the input."""
    if changes := [field for field, value in kustomization.items() if value and field not in _HARMLESS_FIELDS]:
        message = f"this Kustomization changes the objects by {', '.join(changes)}, which Joiner does not apply"
        findings.warning(kustomization.place_of(changes[0]), f"{message}; {_render_first(folder)}")
    in_input = files | {parent for file in files for parent in file.parents}
    for listed in map(kustomization.seq, _LISTING_FIELDS):
        for index, resource in enumerate(listed):
            if _path_in(folder, str(resource)) not in in_input:
                message = "this Kustomization adds objects from outside the input, which are left out"
                findings.warning(listed.place_of(index), f"{message}; {_render_first(folder)}")


def _patch_files(kustomization: Map) -> list[str]:
    with_paths = (*kustomization.seq("patches").maps(), *kustomization.seq("patchesJson6902").maps())
    listed = (*kustomization.seq("patches"), *kustomization.seq("patchesStrategicMerge"))
    return [patch.text("path") for patch in with_paths] + [patch for patch in listed if isinstance(patch, str)]


def _path_in(folder: str, relative: str) -> Path:
    return Path(os.path.abspath(os.path.join(folder, relative)))


def _render_first(folder: str) -> str:
    return f"render the folder first: kubectl kustomize {folder} | joiner plan -"
