"""The chart of the layer's cases."""

from pathlib import Path

from matplotlib.figure import Figure


def draw_chart(rows: list[dict], path: Path) -> None:
    canvas = Figure(figsize=(9, 3.6), layout="constrained")
    series = {
        "fairscale": ("fairscale", "torch", "tab:gray"),
        "syncnorm": ("syncnorm", "torch", "tab:blue"),
        "syncnorm with fused ReLU": ("syncnorm relu", "torch relu", "tab:orange"),
    }
    panels = canvas.subplots(1, 2, sharey=True)
    for axes, layout in zip(panels, ("contiguous", "channels last"), strict=True):
        cases = [row for row in rows if row.get("layout") == layout]
        for label, (contender, baseline, color) in series.items():
            ratios = [row[contender] / row[baseline] for row in cases]
            axes.scatter([row["bytes"] / 2**20 for row in cases], ratios, 9, color, label=label)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", yscale="log", title=layout, xlabel="input on each rank (MB)")
        axes.set_yticks([0.1, 0.3, 1, 3, 10, 30], ["0.1", "0.3", "1", "3", "10", "30"])
    panels[0].set_ylabel("time / unsynchronized PyTorch")
    panels[0].legend(frameon=False, loc="upper right")
    canvas.savefig(path, dpi=110)
