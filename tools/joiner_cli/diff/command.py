"""`joiner diff`: reads two configurations and a cluster, and reports on the step from one to the other."""

from joiner.model.k8s import labels
from joiner_cli import catalog_file, inputs
from joiner_cli.deployed import CommandError
from joiner_cli.diff import report
from joiner_cli.savings import reading
from joiner_cli.savings.report import Json
from joiner_cli.zones import named_by_pools


def diff(
    base_path: str,
    head_path: str,
    paths: list[str],
    options: reading.KubeconfigOptions,
    catalog_path: str | None,
    now: float,
) -> Json:
    """Returns the report. The cluster's nodes and pods come from `paths`, or else from the kubeconfig's cluster."""
    base = inputs.read(paths=[base_path], catalog_path=catalog_path, only_plans=True).manifests
    head = inputs.read(paths=[head_path], catalog_path=catalog_path, only_plans=True).manifests
    names = {base.config.cluster.name, head.config.cluster.name} - {inputs.UNNAMED_CLUSTER}
    if len(names) > 1:
        raise CommandError(f"BASE and HEAD are for different clusters: {' and '.join(sorted(names))}")

    found = reading.read(paths, options, reading.known_types(catalog_path))
    if found.config.pools:
        raise CommandError("PATH holds pools; give the pools as BASE and HEAD, and only the cluster's objects as PATH")
    notes = [*found.notes, *reading.check_objects(found.objects)]

    zones = reading.zones_of(found.objects)
    named = (*named_by_pools(base), *named_by_pools(head))
    zones = sorted({*zones, *(zone for zone in named if labels.region_of(zone) == labels.region_of(zones[0]))})
    result = report.as_json(base.config, head.config, found.objects, catalog_file.read(catalog_path, zones), zones, now)
    if base.config.pools and not result["nodes"]:
        pools = ", ".join(pool.name for pool in base.config.pools)
        notes.append(f"No node is in a pool of BASE ({pools}). Check that this is the right cluster.")
    return {"cluster": next(iter(names), found.name), **result, "notes": notes + result["notes"]}
