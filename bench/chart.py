"""Draws the settled cost for docs/performance.md, from the last run of that benchmark."""

import json
import sys
from html import escape
from pathlib import Path

from bench.bench_pool import NARROW, WIDE

CHART = Path("docs/images/settled.svg")
_COLOURS = {WIDE: "#2563c9", NARROW: "#16a08a"}
_LEFT, _WHOLE, _TOP, _GROUP, _BAR = 210, 440, 76, 44, 16  # pixels; _WHOLE stands for the model's cost


def draw(results: Path) -> None:
    if not (source := results / "settled.json").is_file():
        sys.exit(f"there is no {source}; run make bench DATA=FOLDER ONLY=settled first")
    rows = json.loads(source.read_text())
    workloads = list(dict.fromkeys(row["Workload (pods)"] for row in rows))
    bottom = _TOP + _GROUP * len(workloads)
    parts = [_text(16, 26, "Joiner's settled cost, as a share of a model of Karpenter's", 'font-weight="bold"')]
    for number, (pool, colour) in enumerate(_COLOURS.items()):
        parts += [_bar(16 + 110 * number, 38, _BAR, colour), _text(38 + 110 * number, 51, pool)]
    for number, name in enumerate(workloads):
        parts.append(_text(_LEFT - 10, _TOP + _GROUP * number + _BAR + 5, name, 'text-anchor="end"'))
    for row in rows:
        share = 1 + row["Joiner against that, %"] / 100
        y = _TOP + _GROUP * workloads.index(row["Workload (pods)"]) + (_BAR + 1) * list(_COLOURS).index(row["Pool"])
        parts.append(_bar(_LEFT, y, share * _WHOLE, _COLOURS[row["Pool"]]))
        parts.append(_text(_LEFT + share * _WHOLE - 6, y + 13, f"{share:.0%}", 'text-anchor="end" fill="#fff"'))
    parts.append(f'<path d="M{_LEFT + _WHOLE} {_TOP - 8}V{bottom}" stroke="#555" stroke-dasharray="4 3"/>')
    parts.append(_text(_LEFT + _WHOLE, _TOP - 14, "the model", 'text-anchor="middle"'))
    size = f'width="{_LEFT + _WHOLE + 70}" height="{bottom + 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    CHART.write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]))


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{_BAR}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'
