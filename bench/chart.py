"""One picture of a table of results: how each kind of work stands to its fastest peer."""

import collections


def draw(lines, path):
    from matplotlib.figure import Figure

    ratios = collections.defaultdict(list)
    for cells in (line.split(" | ") for line in lines):
        if len(cells) == 7 and cells[4].endswith("×"):
            ratios[cells[0].strip("| ").replace("`", "")].append(float(cells[4][:-1]))
    figure = Figure(figsize=(9, 1 + 0.22 * len(ratios)), layout="constrained")
    ax = figure.subplots()
    for row, found in enumerate(ratios.values()):
        ax.scatter(found, [row] * len(found), s=16, color=["C0" if r >= 2 else "C1" for r in found])
    ax.axvline(1, color="0.3", linewidth=1)
    ax.axvline(2, color="0.3", linewidth=1, linestyle=":")
    ax.set_yticks(range(len(ratios)), ratios, fontsize=8)
    ax.set(xscale="log", xlabel="times faster than the fastest peer; a dot for each shape")
    ax.set_ylim(len(ratios), -1)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    figure.savefig(path, dpi=110)
