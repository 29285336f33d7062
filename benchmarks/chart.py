"""Draws the training results that `speed.py --peers > FILE` printed, a panel for each file.

python benchmarks/chart.py OUT.png FILE...
"""

import pathlib
import re
import sys

import numpy as np
from matplotlib.figure import Figure

COLOURS = {"limit": "0.75", "jaxloop": "C0", "Keras": "C3", "REAX": "C2"}


def read(file):
    """Returns the version, and for each workload the times as multiples of jaxloop's."""
    head, *blocks = re.split(r"\n(?=\S)", pathlib.Path(file).read_text())
    found = {x.partition("\n")[0]: dict(re.findall(r"(?m)^  (\w+) .* step  ([\d.]+)x", x), jaxloop=1) for x in blocks}
    return head.partition(" on ")[0], {title: times for title, times in found.items() if "Keras" in times}


def main(out, *files):
    figure = Figure((4 + 3.2 * len(files), 4.6), layout="constrained")
    for axes, file in zip(
        figure.subplots(1, len(files), sharex=True, sharey=True, squeeze=False)[0], files, strict=True
    ):
        version, results = read(file)
        for place, (who, colour) in enumerate(COLOURS.items()):
            speeds = {i: float(x["hand"]) / float(x[who]) for i, x in enumerate(results.values()) if who in x}
            bars = axes.barh(np.array([*speeds]) + (place - 1.5) / 5, speeds.values(), 0.18, color=colour, label=who)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", lw=0.8, zorder=0)
        axes.set(yticks=range(len(results)), yticklabels=list(results), ylim=(len(results) - 0.5, -0.5))
        axes.set(title=version, xlabel="speed, where the hand-written loop is 1", xmargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
