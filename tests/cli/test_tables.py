import io

import pytest
from rich.console import Console

from joiner_cli.tables import table


@pytest.mark.parametrize(("width", "nodes"), [(80, 4), (200, 14)])
def test_a_long_list_of_types_wraps_and_leaves_the_cost_whole(width, nodes):
    row = ("scale-up", "60", str(nodes), "0.5891", ", ".join(["m7i-flex.4xlarge"] * nodes))
    output = io.StringIO()

    Console(file=output, width=width).print(table("Cost", ("After", "Running pods", "Nodes", "$/h", "Types"), [row]))

    assert output.getvalue().splitlines()[2].split()[:4] == list(row[:4])
    assert output.getvalue().count("m7i-flex.4xlarge") == nodes
