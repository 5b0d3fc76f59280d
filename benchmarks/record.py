"""Updates the results table in docs/benchmarks.md, and redraws the chart from that table."""

import re
from pathlib import Path

from benchmarks.results import Result, header

_DOCS = Path(__file__).parents[1] / "docs"
# A row with both llama-server ratios. The groups are the workload and the two ratios.
_COMPARED = re.compile(
    r"^\| (?!Transformers)([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)×[^|]+\|[^|]+\| ([\d.]+)×", re.M
)
_TABLE = re.compile(r"^\| Workload \| chat-sessions .*\n.*\n((?:\|.*\n)*)", re.M)


def update(result: Result) -> None:
    """Replace the workload's row and its table's header. A new row goes at the end."""
    page = _DOCS / "benchmarks.md"
    row = re.compile(rf"^\| {re.escape(result.workload)} \|.*$", re.M)

    def updated(table: re.Match[str]) -> str:
        rows, replaced = row.subn(lambda _: result.row(), table[1])
        return f"{header(result.peers)}\n{rows}" if replaced else table[0]

    text = _TABLE.sub(updated, page.read_text())
    if not row.search(text):
        text += result.row() + "\n"
    page.write_text(text)
    charted = [table[1] for table in _TABLE.finditer(text) if table[0].startswith(header())]
    if rows := _COMPARED.findall("".join(charted)):
        _draw(rows)


def _draw(rows: list[tuple[str, str, str]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "chart", "svg.fonttype": "none", "font.size": 9})
    names, *columns = zip(*rows, strict=True)
    figure = Figure(figsize=(8, 0.42 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    series = [
        ("llama-server on its defaults", "#1f6feb", -0.2),
        ("llama-server on its best settings", "#9db8dd", 0.2),
    ]
    for ratios, (label, colour, shift) in zip(columns, series, strict=True):
        places = [n + shift for n in range(len(names))]
        lengths = [float(ratio) - 1 for ratio in ratios]
        axes.barh(places, lengths, 0.38, left=1, color=colour, label=f"beside {label}")
        for place, ratio in zip(places, ratios, strict=True):
            axes.text(max(float(ratio), 1) * 1.04, place, f"{ratio}×", va="center", fontsize=8)
    axes.set(xscale="log", xlim=(0.5, 100), xlabel="How many times as fast chat-sessions is")
    axes.set_xticks([1, 2, 5, 10, 20, 50], [f"{n}×" for n in (1, 2, 5, 10, 20, 50)])
    axes.set_yticks(range(len(names)), names)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(_DOCS / "speed.svg", metadata={"Date": None})
