"""Print the results of the GPU benchmark as Markdown."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.gpu.cases import COPY, FUSED, SYNCHRONIZED, UNSYNCHRONIZED, Case

type Results = dict[Case, dict[str, dict]]  # by case and contender

# A fused step reads or writes 8 tensors of the input's size, and a copy 2.
FUSED_TRAFFIC_OVER_COPY = 4


class Target(NamedTuple):
    title: str
    baseline: str
    limit: float
    includes_case: Callable[[Case], bool]


TARGETS = [
    Target(
        "device time of a layer, against `nn.SyncBatchNorm` and ReLU",
        SYNCHRONIZED,
        0.5,
        lambda case: case.part == "layers",
    ),
    Target(
        "against unsynchronized `nn.BatchNorm2d` and ReLU",
        UNSYNCHRONIZED,
        0.8,
        lambda case: case.part == "layers",
    ),
    Target(
        "bandwidth above 100 MB, against a copy",
        COPY,
        0.8,
        lambda case: case.part == "layers" and case.input_bytes > 100e6,
    ),
    Target(
        "an eager ResNet-50 step at 2 to 8 images, against `nn.SyncBatchNorm`",
        SYNCHRONIZED,
        0.5,
        lambda case: (case.part, case.subject) == ("eager", "resnet50") and case.image_count <= 8,
    ),
]


def compute_ratio(results: dict[str, dict], baseline: str) -> float | None:
    """The fused time over the time of `baseline`; for a copy, the ratio of the bandwidths."""
    fused_seconds, seconds = (results.get(name, {}).get("seconds") for name in (FUSED, baseline))
    if not (fused_seconds and seconds):
        return None
    if baseline == COPY:
        return FUSED_TRAFFIC_OVER_COPY * seconds / fused_seconds
    return fused_seconds / seconds


def _print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _print_header(*cells: str) -> None:
    _print_row(*cells)
    _print_row(*["---"] * len(cells))


def _list_baselines(contenders: list[str]) -> list[str]:
    return [name for name in (SYNCHRONIZED, UNSYNCHRONIZED, COPY) if name in contenders]


def print_case_header(contenders: list[str]) -> None:
    ratios = [
        "bandwidth / copy" if name == COPY else f"fused / {name}"
        for name in _list_baselines(contenders)
    ]
    _print_header("Case", *(f"{name}: µs (peak MB)" for name in contenders), *ratios)


def print_case(case: Case, results: dict[str, dict]) -> None:
    cells = [
        "FAILED"
        if "error" in result
        else f"{1e6 * result['seconds']:.1f} ({result['peak_bytes'] / 1e6:.0f})"
        for result in results.values()
    ]
    ratios = [compute_ratio(results, name) for name in _list_baselines(list(results))]
    _print_row(case, *cells, *("" if ratio is None else f"{ratio:.2f}" for ratio in ratios))


def print_failures(results: Results) -> None:
    """Print each distinct error once, with the first case in which it occurred."""
    cases_by_error: dict[tuple[str, str], list[Case]] = {}
    for case, by_contender in results.items():
        for contender, result in by_contender.items():
            if "error" in result:
                cases_by_error.setdefault((contender, result["error"]), []).append(case)
    for (contender, error), cases in cases_by_error.items():
        print(f"- {contender} FAILED in {len(cases)} cases, first {cases[0]}: {error[:300]}")


def print_targets(results: Results) -> None:
    _print_header("Fused", "Target", "Geometric mean", "Cases that meet it", "Worst case")
    for title, baseline, limit, includes_case in TARGETS:
        ratios = {
            case: ratio
            for case, by_contender in results.items()
            if includes_case(case) and (ratio := compute_ratio(by_contender, baseline))
        }
        sign, bound = (-1, f"at least {limit}") if baseline == COPY else (1, f"at most {limit}")
        if not ratios:
            _print_row(title, bound, "not measured", "", "")
            continue
        mean = geometric_mean(ratios.values())
        met_count = sum(sign * ratio <= sign * limit for ratio in ratios.values())
        _, worst_case = max((sign * ratio, case) for case, ratio in ratios.items())
        _print_row(
            title,
            bound,
            f"{mean:.2f}, {'met' if sign * mean <= sign * limit else 'MISSED'}",
            f"{met_count} of {len(ratios)}",
            f"{ratios[worst_case]:.2f} ({worst_case})",
        )
