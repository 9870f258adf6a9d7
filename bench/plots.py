"""The pictures in docs/."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from figures import number, size_name

DOCS = Path(__file__).parents[1] / "docs"
plt.switch_backend("agg")
plt.rcParams.update({"font.size": 10, "axes.spines.top": False, "axes.spines.right": False})


def save(figure: Any, name: str) -> None:
    figure.savefig(DOCS / name, dpi=110, metadata={"Software": None})


def plot_faults(panels: dict[str, dict[str, list[float]]]) -> None:
    figure, axes = plt.subplots(3, 2, figsize=(9, 4.8), layout="constrained")
    for axis, (title, systems) in zip(axes.flat, panels.items(), strict=True):
        medians = {
            name.replace("reknit", "Reknit"): max(statistics.median(values), 0)
            for name, values in systems.items()
            if values
        }
        bars = axis.barh(list(medians), list(medians.values()), 0.65, color=["#2563eb", "#9aa5b5", "#9aa5b5"])
        axis.bar_label(bars, list(map(number, medians.values())), padding=4)
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.set(xticks=[], xlim=(0, 1.15 * max(medians.values())), ylim=(len(medians) - 0.4, -0.6))
        axis.spines["bottom"].set_visible(False)
    figure.supxlabel("medians with four PyTorch workers on two cores", fontsize=9, color="#5f6b7c")
    save(figure, "faults.png")


def plot_collectives(by_workers: dict[int, dict[tuple[str, int], list[float]]]) -> None:
    figure, axes = plt.subplots(1, len(by_workers), figsize=(9, 3.2), sharey=True, layout="constrained")
    for axis, (workers, cells) in zip(axes, by_workers.items(), strict=True):
        for collective in dict.fromkeys(name for name, _ in cells):
            own = {size_name(size): values for (name, size), values in cells.items() if name == collective}
            [line] = axis.plot(list(own), list(map(statistics.median, own.values())), marker="o", label=collective)
            lows, highs = list(map(min, own.values())), list(map(max, own.values()))
            axis.fill_between(list(own), lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
        axis.axhline(1, color="#5f6b7c", linestyle="--", linewidth=1)
        axis.set_title(f"{workers} workers", loc="left", fontsize=10, fontweight="bold")
    axes[0].set(ylabel="time over Open MPI's", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    save(figure, "collectives.png")
