"""Each part's ratios beside their targets."""

import itertools
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple


class Figure(NamedTuple):
    title: str
    contender: str
    baseline: str | None  # None: the value itself
    target: float | None = None
    includes_row: Callable[[dict], bool] = lambda row: True
    summary: Callable[[list[float]], float] = geometric_mean


def match_value(key: str, value: str) -> Callable[[dict], bool]:
    return lambda row: row[key] == value


def match_size(min_bytes: float, max_bytes: float = float("inf")) -> Callable[[dict], bool]:
    return lambda row: min_bytes <= row["bytes"] < max_bytes


def is_mobile_model(row: dict) -> bool:
    return not row["model"].startswith("resnet")


def create_layout_figures(title: str, contender: str, baseline: str, target: float) -> list[Figure]:
    return [
        Figure(title, contender, baseline, target),
        Figure(
            "  contiguous alone", contender, baseline, target, match_value("layout", "contiguous")
        ),
        Figure(
            "  channels last alone",
            contender,
            baseline,
            target,
            match_value("layout", "channels last"),
        ),
    ]


MB = 2**20
TORCH = ("syncnorm", "torch")
SB3 = ("syncnorm", "stable-baselines3")
FIGURES = {
    "layers": [
        Figure("layer / nn.BatchNorm2d", *TORCH, 0.55),
        Figure("  its worst case", *TORCH, 1.1, summary=max),
        Figure("  contiguous alone", *TORCH, None, match_value("layout", "contiguous")),
        Figure("  channels last alone", *TORCH, 0.70, match_value("layout", "channels last")),
        Figure("  under 256 KB alone", *TORCH, 0.9, match_size(0, MB / 4)),
        Figure("  256 KB to 1 MB alone", *TORCH, None, match_size(MB / 4, MB)),
        Figure("  1 MB or more alone", *TORCH, None, match_size(MB)),
        Figure("  with ReLU", "syncnorm relu", "torch relu", 0.42),
        Figure("  with SiLU", "syncnorm silu", "torch silu", 0.42),
        Figure("  in bfloat16", "syncnorm bfloat16", "torch bfloat16", 0.70),
        Figure("  on (N, C) input", "syncnorm flat", "torch flat", 0.80),
        Figure("the floor / nn.BatchNorm2d", "floor", "torch"),
        Figure(
            "  channels last alone", "floor", "torch", None, match_value("layout", "channels last")
        ),
        Figure("  of 1 MB or more / four clones", "floor", "four clones", None, match_size(MB)),
        Figure("layer / fairscale's", "syncnorm", "fairscale"),
        Figure(
            "layer of 1 MB or more / four clones", "syncnorm", "four clones", 1.6, match_size(MB)
        ),
        Figure("masked / unmasked", "masked", "syncnorm", 1.3),
    ],
    "norms": [
        *create_layout_figures("group norm / nn.GroupNorm", "group", "torch group", 0.75),
        *create_layout_figures("group norm with SiLU", "group silu", "torch group silu", 0.45),
        *create_layout_figures(
            "instance norm / nn.InstanceNorm2d", "instance", "torch instance", 0.75
        ),
        *create_layout_figures(
            "instance norm with SiLU", "instance silu", "torch instance silu", 0.45
        ),
        *create_layout_figures("renorm / our batch norm", "renorm", "batch", 1.1),
    ],
    "threads": [
        Figure("two threads / nn.BatchNorm2d", *TORCH, 1.0),
        Figure("  in eval mode", "syncnorm eval", "torch eval", 1.0),
        Figure("  in eval mode, forward only", "syncnorm inference", "torch inference", 1.0),
    ],
    "gather": [
        Figure("gather / bare collectives", "syncnorm", "bare", 1.2, match_value("kind", "even")),
        Figure("  on uneven ranks", "syncnorm", "bare", None, match_value("kind", "uneven")),
    ],
    "exchange": [Figure("exchange / gloo's all_gather", "syncnorm", "all_gather", 0.05)],
    "models": [
        Figure("model / unconverted", *TORCH, 1.00),
        Figure("  fused, the last two", "fused", "torch", 0.80, is_mobile_model),
        Figure("  the floor: waiting alone", "floor", "torch"),
        Figure("  fairscale", "fairscale", "torch"),
        Figure("model over gloo / fairscale", "gloo", "fairscale", 0.70),
    ],
    "formats": [
        Figure(
            "channels-last model / unconverted", *TORCH, 1.00, match_value("kind", "channels last")
        ),
        Figure("model under autocast / unconverted", *TORCH, 1.00, match_value("kind", "autocast")),
    ],
    "ddp": [Figure("model under DDP / unconverted", *TORCH)],
    "shapes": [
        Figure("changing shapes, layer / PyTorch's", *TORCH, None, match_value("kind", "layer")),
        Figure(
            "  channels last alone", *TORCH, 1.0, match_value("case", "one layer, channels last")
        ),
        Figure("changing shapes, model / unconverted", *TORCH, None, match_value("kind", "model")),
    ],
    "four_ranks": [
        Figure("four ranks, model / unconverted", *TORCH),
        Figure("  over gloo", "gloo", "torch"),
        Figure("  fairscale", "fairscale", "torch"),
    ],
    "compiled": [Figure("compiled model / compiled unconverted", *TORCH, 1.05)],
    "data_parallel": [
        Figure("DataParallel, 200 layers / 20", "200 layers", "20 layers", 11),
        Figure("  forward only", "200 layers forward", "20 layers forward", 11),
    ],
    "moments": [
        Figure(
            "moments of (4096, 64) / SB3's", *SB3, 0.5, match_value("case", "(4096, 64) float32")
        ),
        Figure("  of (16, 64)", *SB3, 1.5, match_value("case", "(16, 64) float32")),
        Figure("  of (4096,)", *SB3, 1.5, match_value("case", "(4096,) float32")),
        Figure("  over all batches", *SB3),
    ],
    "monitor": [Figure("monitored / plain", "monitored", "plain", 1.05)],
    "memory": [Figure("bytes kept, fused / unfused", "fused", "unfused", 0.70)],
    "startup": [
        Figure("first step, empty cache (s)", "cold", None, 10),
        Figure("first step, warm cache (s)", "warm", None, 1.5),
    ],
}
_PARTS_WITHOUT_TABLE = ("layers", "norms", "threads")
_HIDDEN_COLUMNS = ("kind", "model", "note")


def print_part(part: str, rows: list[dict]) -> None:
    if part not in _PARTS_WITHOUT_TABLE:
        _print_cases(rows)
    for note in {row["note"] for row in rows if "note" in row}:
        print(note)
    if rows and part in FIGURES:
        print(f"{'':40}{'measured':>9}{'range':>14}{'at most':>9}")
        for figure in FIGURES[part]:
            print(f"{figure.title:40}{_format_result(figure, rows)}")


def _print_cases(rows: list[dict]) -> None:
    """A table for each run of rows that have the same columns."""
    for keys, group in itertools.groupby(rows, _list_columns):
        table = [keys, *([_format_cell(row[key]) for key in keys] for row in group)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
        print()


def _list_columns(row: dict) -> list[str]:
    return [key for key in row if key not in _HIDDEN_COLUMNS]


def _format_cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_result(figure: Figure, rows: list[dict]) -> str:
    ratios = [
        row[figure.contender] / (1 if figure.baseline is None else row[figure.baseline])
        for row in rows
        if figure.contender in row and figure.includes_row(row)
    ]
    if not ratios:
        return f"{'no case':>9}"
    value, target = figure.summary(ratios), figure.target
    value_range = f"{min(ratios):.2f}-{max(ratios):.2f}" if len(ratios) > 1 else ""
    verdict = "" if target is None else f"{target:9.2f}  {'met' if value <= target else 'MISSED'}"
    return f"{value:9.3f}{value_range:>14}{verdict}".rstrip()
