"""Draws docs/speed.svg from the peer suite's table in docs/speed.md: `python -m benches.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = re.search(
        r"^\| Input .*?\n\n", (DOCS_DIRECTORY / "speed.md").read_text(), re.DOTALL | re.MULTILINE
    )
    rows = [line.strip("| ").split(" | ") for line in table[0].strip().splitlines()[2:-1]]
    peer, ours = ([float(row[column].replace(",", "")) for row in rows] for column in (2, 3))
    y_positions = range(len(rows))
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.hlines(y_positions, ours, peer, color="#c9ccd1", zorder=1)
    axes.scatter(ours, y_positions, color="#d1541f", label="optreg")
    axes.scatter(peer, y_positions, color="#1f5f99", marker="s", label="lmSubsets")
    for y, row in enumerate(rows):
        axes.annotate(f"{row[4]}×", (peer[y], y), (8, 0), textcoords="offset points", va="center")
    axes.set_yticks(y_positions, [f"{row[0]}, {row[1]}" for row in rows])
    axes.set(xscale="log", xlim=(0.7, 7e5), xlabel="Time to a proven answer")
    axes.set_xticks([1, 10, 100, 1e3, 1e4, 1e5], ["1 ms", "10 ms", "0.1 s", "1 s", "10 s", "100 s"])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "optreg"}):
        figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
