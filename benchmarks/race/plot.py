"""Drawing each route's speed against its fidelity."""

import itertools

import matplotlib.pyplot as plt

from hcedge.evaluation.gate import TOLERANCES


def draw(routes, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hcedge", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    limit, top = TOLERANCES["int8"].mean_difference, 1.15 * max(route.difference for route in routes)
    axes.axhspan(limit, max(top, limit), color="#fbe9e7", label="past the gate's limit")
    for route, marker in zip(routes, itertools.cycle("v^<>sDph*PXd"), strict=False):
        colour = "#1565c0" if route.name.startswith("hcedge") else "#555555" if route.passes else "#c62828"
        point = (1000 / route.milliseconds, route.difference)
        axes.scatter(
            *point,
            marker="o" if route.name.startswith("hcedge") else marker,
            color=colour,
            s=90 if route.name.startswith("hcedge INT8") else 35,
            label=route.name,
        )
        if "INT8" in route.name:
            axes.annotate(route.name, point, (0, 8), textcoords="offset points", ha="center", color=colour)
    axes.set(xlabel="memes a second at batch 1, from file to score", ylabel="mean score difference from PyTorch")
    axes.set(xlim=(0, 1.2 * max(1000 / route.milliseconds for route in routes)), ylim=(-top / 25, top))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
