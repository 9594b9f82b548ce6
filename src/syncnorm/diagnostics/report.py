"""The text and the HTML page of `syncnorm run --report`, from the results of the other tools."""

import base64
import io
import re
from typing import Any, NamedTuple

from torch import nn

from syncnorm.diagnostics.check import compare_ranks
from syncnorm.diagnostics.findings import (
    Block,
    Finding,
    Printable,
    format_count,
    group_findings,
    render_html,
)
from syncnorm.diagnostics.inspection import CONVERT_FIX
from syncnorm.diagnostics.monitor import Monitor
from syncnorm.diagnostics.monitor.presentation import LONG_WAIT_SECONDS, create_layer_table
from syncnorm.diagnostics.script_step import LossTerm, compare_loss_terms
from syncnorm.diagnostics.summary import summary
from syncnorm.diagnostics.verify import Verification
from syncnorm.diagnostics.verify.fixes import format_class_option
from syncnorm.sync.paths import named_modules
from syncnorm.transports.base import format_ranks

# Findings that say why a module's results depend on the split, as a failure of `verify` does.
_SPLIT_CODES = ("plain-batch-norm", "own-statistics", "parameters-differ", "buffers-differ")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem; padding: .6rem .9rem; border-radius: .3rem; background: #fdf0c8 }
h1.good { background: #d9f0dc } h1.bad { background: #fadad7 }
h2 { font-size: 1.05rem; margin-top: 2rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .5rem 1.2rem }
dt { font-weight: 600 } dd { margin: 0; min-width: 0; overflow-wrap: anywhere }
table { border-collapse: collapse; font-size: .9em; display: block; overflow-x: auto }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #ddd }
code { white-space: nowrap; background: #f1f1f1; padding: 0 .2em } img { max-width: 100% }
"""


class RankState(NamedTuple):
    """What one rank contributes to the report, as values that JSON can hold."""

    description: str | None  # from `describe_rank`; None if that failed
    verification: dict[str, Any]  # the fields of a `Verification`
    loss_terms: list[list[Any]]  # for each backward pass, each `LossTerm`
    wait_seconds: float | None  # how long it waits for the other ranks in one forward
    error: str


class JobReport(Printable):
    """The verdict, an answer to each question, and each problem once."""

    def __init__(
        self,
        model: nn.Module,
        monitor: Monitor | None,
        states: dict[int, RankState],
        world_size: int,
        compared_step: int,
    ) -> None:
        self._layers, self._monitor, self._states = summary(model), monitor, states
        self._world_size, self.compared_step = world_size, compared_step
        self.step_count = compared_step  # the steps of the run so far
        descriptions = {rank: x.description for rank, x in states.items() if x.description}
        self._missing_ranks = [rank for rank in range(world_size) if rank not in descriptions]
        findings = compare_ranks(model, descriptions)
        # A correct job can have the notes of `check`: values that differ, and guesses from code.
        self._notes = group_findings(findings.notes)
        # A plain batch norm implies the findings about DDP's broadcast and about its statistics.
        # So does `--group-size`, and DDP treats PyTorch's own layers in subgroups the same way.
        plain = {each.layer for each in findings if each.code == "plain-batch-norm"}
        has_subgroups = any(0 < len(layer.ranks) < world_size for layer in self._layers)
        classes = {path: type(module) for path, module in named_modules(model)}
        self._findings = [
            _add_option(each, classes.get(each.layer))
            for each in findings
            if not (each.code.startswith("buffer-broadcast") and (plain or has_subgroups))
            if not (each.code == "statistics-differ" and each.layer in plain)
        ]
        self._problems = group_findings(self._findings)

        results = [Verification(**state.verification) for state in states.values()]
        self._result = result = max(
            results, key=lambda x: (x.verdict == "FAILED", bool(x), x.compared_loss)
        )
        explained = {each.layer for each in self._findings if each.code in _SPLIT_CODES}
        if result.module is not None and result.module not in explained:
            self._problems.append(Finding("verify", "the first batch", result.reason, result.cure))
        self._loss = compare_loss_terms(
            {r: [[LossTerm(*x) for x in each] for each in states[r].loss_terms] for r in states}
        )
        if isinstance(self._loss, Finding) and not (result.compared_loss and result.cure):
            self._problems.append(self._loss)

    def render_page(self) -> str:
        """A whole HTML document, which adds the tables of layers and the monitor's plot."""
        headline, answers = self._get_blocks()
        color = "bad" if self._problems else "good" if self._is_complete() else "open"
        parts = [f'<h1 class="{color}">{headline}</h1>', render_html(answers)]
        if self._layers:
            table = self._layers.create_table({x.problem for x in (*self._findings, *self._notes)})
            parts += ["<h2>Normalizing modules</h2>", *map(render_html, table)]
        if self._monitor is not None and self._monitor.advice().matters is not None:
            parts += ["<h2>Own and pooled statistics</h2>", _render_plot(self._monitor)]
            parts += map(render_html, create_layer_table(self._monitor.layers()))
        head = f'<meta charset="utf-8"><title>syncnorm report</title><style>{_STYLE}</style>'
        return "\n".join(['<!doctype html><html lang="en">', head, *parts, "</html>"])

    def _get_blocks(self) -> list[Block]:
        verdict = "NO PROBLEM FOUND" if self._is_complete() else "NOT FULLY JUDGED"
        if self._problems:
            verdict = f"{format_count(len(self._problems), 'problem').upper()} FOUND"
        unjudged_loss, loss = self._describe_loss()
        unjudged = [
            format_ranks(self._missing_ranks) if self._missing_ranks else "",
            "the first batch" * (self._result.verdict == "INCONCLUSIVE"),
            *dict.fromkeys(note.code for note in self._notes),
            unjudged_loss,
        ]
        scope = f"{format_count(self._world_size, 'rank')}, step {self.step_count}"
        suffix = f"; not judged: {', '.join(filter(None, unjudged))}" * any(unjudged)
        notes = [*(f"[{x.code}] {x.layer}: {x.message}" for x in self._notes), *self._result.notes]
        answers = {
            "Layers": self._layers.headline(),
            "Between ranks": self._describe_ranks(),
            "First batch": self._describe_first_batch(),
            "Loss": loss,
            "Does it matter": self._describe_effect(),
            "Who is slow": self._describe_waits(),
            **{
                f"Problem {number}": f"[{each.code}] {each.layer}: {each.message}"
                for number, each in enumerate(self._problems, 1)
            },
            **({"Notes": " ".join(notes)} if notes else {}),
        }
        return [f"syncnorm report: {verdict} ({scope}){suffix}", answers]

    def _is_complete(self) -> bool:
        return bool(self._result) and not (self._missing_ranks or self._notes)

    def _describe_ranks(self) -> str:
        if self._world_size == 1:
            return "There is only one rank, so nothing was compared."
        codes = {finding.code for finding in self._findings}
        text = f"At step {self.compared_step}, all replicas had equal parameters and buffers."
        if any(code.endswith("-differ") or code == "plain-batch-norm" for code in codes):
            text = "They do not train alike: see below."
        elif any(note.code.endswith("-differ") for note in self._notes):
            text = "NOT JUDGED. They hold different values, which is correct only for a pipeline."
        if not self._missing_ranks:
            return text
        error = next((x.error for x in self._states.values() if x.error), "No answer came.")
        others = f" The others: {text}" * (self._world_size - len(self._missing_ranks) > 1)
        return f"NOT JUDGED for {format_ranks(self._missing_ranks)}. {error}{others}"

    def _describe_first_batch(self) -> str:
        result = self._result
        if result.verdict == "INCONCLUSIVE":
            return f"NOT JUDGED. {' '.join(result.unjudged)}"
        split = " + ".join(map(str, result.splits[-1]))
        if result:
            return f"PASSED. Its first samples give the same step whole and split as {split}."
        is_new = bool(result.cured_by) and not any(x.code == "verify" for x in self._problems)
        tried = f" On a copy, {result.cured_by} removed the difference." * is_new
        return f"FAILED on its first samples, split as {split}: see below.{tried}"

    def _describe_loss(self) -> tuple[str, str]:
        """What the headline must list as not judged, and the answer."""
        advice = "Test it with `syncnorm.verify(model, batch, loss=...)`."
        if isinstance(self._loss, Finding):
            return "", "It is a mean over counts that differ between ranks: see below."
        if self._result.compared_loss and self._result.verdict != "INCONCLUSIVE":
            return "", "The model computes it, so it is a part of the first batch's verdict."
        if not self._loss:
            return "the loss", f"NOT JUDGED. Its weights could not be compared. {advice}"
        return "whether the loss mixes samples", (
            f"Up to step {self.compared_step}, its means weighted the values of all ranks equally. "
            f"That is not enough for a loss that mixes samples, as a contrastive one does. {advice}"
        )

    def _describe_effect(self) -> str:
        if self._monitor is None:
            return "Not measured: that takes synchronized layers, on the CPU or not compiled."
        advice = self._monitor.advice()
        if advice.matters is False:
            return f"{advice.verdict} That can change once the model has learned something."
        return re.sub(
            r"`syncnorm\.convert.*subgroups\((\d+)\)\)`", r"`--group-size \1`", advice.verdict
        )

    def _describe_waits(self) -> str:
        """The rank that waits least is the one for which the others wait."""
        waits = {r: x.wait_seconds for r, x in self._states.items() if x.wait_seconds is not None}
        if len(waits) < max(2, self._world_size):
            return "Not measured: that takes several ranks that exchange for a few steps."
        slowest, longest = min(waits, key=waits.__getitem__), max(waits.values())
        if longest - waits[slowest] <= max(LONG_WAIT_SECONDS, waits[slowest]):
            return f"No rank stands out. The longest mean wait is {1e3 * longest:.1f} ms a forward."
        return (
            f"Rank {slowest}. The others wait up to {1e3 * longest:.0f} ms in each forward, and it "
            f"waits {1e3 * waits[slowest]:.0f} ms. Look at its data loading and its device."
        )


def _add_option(finding: Finding, module_type: type | None) -> Finding:
    """Lead the cure with the option of `syncnorm run` that applies it, if there is one."""
    option = "--ddp" * (finding.code == "plain-batch-norm" and finding.cure == CONVERT_FIX)
    if module_type and f"=[{module_type.__name__}]" in finding.cure:
        option = format_class_option(module_type)
    cure = f"Pass `{option}` to `syncnorm run`. In code: {finding.cure}"
    return finding._replace(cure=cure) if option else finding


def _render_plot(monitor: Monitor) -> str:
    try:
        figure = monitor.plot()
    except ImportError as error:
        return render_html(str(error))
    figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    source = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<img alt="The numbers of each layer" src="{source}">'
