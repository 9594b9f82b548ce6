"""The table and the plot of `digits.py`."""

import os
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from matplotlib.figure import Figure

NOISE = 1.5  # points of accuracy: about five of the test images


@dataclass
class Run:
    method: str
    shards: str | None
    accuracy: list[float] = field(default_factory=list)  # after each epoch, as are the weights
    weights: list[torch.Tensor] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    monitor: Any = None

    @property
    def title(self) -> str:
        return f"{self.method}, {self.shards}" if self.shards else self.method

    def compute_distances(self, unsplit: "Run") -> list[float]:
        pairs = zip(self.weights, unsplit.weights, strict=True)
        return [float((actual - expected).norm() / expected.norm()) for actual, expected in pairs]


def print_report(runs: list[Run], ranks: int, path: str) -> None:
    unsplit, *split = runs
    print(f"\n{'':36}{'test accuracy':>14}{'distance':>10}{'step':>10}")
    for run in runs:
        print(
            f"{run.title:36}{run.accuracy[-1]:12.1f} %{run.compute_distances(unsplit)[-1]:10.0e}"
            f"{1e3 * median(run.step_seconds):7.1f} ms"
        )
    print("\nDistance is between a run's weights and those of one process, relative to their norm.")
    for unsynchronized, synchronized in zip(split[::2], split[1::2], strict=True):
        gain = synchronized.accuracy[-1] - unsynchronized.accuracy[-1]
        verdict = (
            "within noise: it matters little here" if abs(gain) < NOISE else "a real difference"
        )
        shards = synchronized.shards
        print(f"With {shards} shards synchronizing gives {gain:+.1f} points, {verdict}.")
    print(
        "This is one seed. Synchronizing matters least when ranks have large, shuffled batches.\n"
        f"With {ranks} ranks on {os.cpu_count()} cores and a model this small, a split step is "
        "mostly DDP's\ntraffic and waiting. `make bench` measures speed."
    )
    draw_plots(unsplit, split, path)
    print(f"The plot is in {path}.")


def draw_plots(unsplit: Run, split: list[Run], path: str) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    accuracy, distance, speed = figure.subplots(1, 3)
    epochs = range(1, len(unsplit.accuracy) + 1)
    accuracy.plot(epochs, unsplit.accuracy, color="silver", linewidth=6, label=unsplit.title)
    colors = ["tab:blue" if run.method == "syncnorm" else "tab:red" for run in split]
    for run, color in zip(split, colors, strict=True):
        style = {"color": color, "linestyle": "-" if run.shards == "shuffled" else "--"}
        accuracy.plot(epochs, run.accuracy, label=run.title, **style)
        distance.semilogy(epochs, run.compute_distances(unsplit), **style)
    accuracy.set(title="Test accuracy (%)", xlabel="epoch")
    accuracy.legend(frameon=False, fontsize=8)
    distance.set(title="Distance from the one-process weights", xlabel="epoch")
    runs = [unsplit, *split]
    times = [1e3 * median(run.step_seconds) for run in runs]
    speed.barh([run.title.replace(", ", "\n") for run in runs], times, color=["silver", *colors])
    speed.set(title="Time a step (ms)")
    speed.invert_yaxis()
    figure.savefig(path, dpi=110)
