"""Compare the outputs, gradients and state of a split with those of the whole batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from syncnorm.diagnostics.verify.result import Comparison
from syncnorm.diagnostics.verify.runner import Key, Run, Runner
from syncnorm.diagnostics.verify.values import (
    Split,
    compute_difference,
    compute_magnitude,
    concatenate_parts,
    match_names,
    upcast_on_host,
)

# Rounding is measured by one run with noise added. A real difference must be this much larger.
_ROUNDING_MARGIN = 10
# Some gradients are zero but for rounding, such as that of a bias before a norm. So each is judged
# on a scale of at least this fraction of the model's largest.
_MIN_GRADIENT_SCALE = 1e-3
# A tolerance above these fractions of a tensor's magnitude makes the verdict inconclusive.
_MAX_OUTPUT_TOLERANCE, _MAX_GRADIENT_TOLERANCE = 0.1, 0.05
_TOLERANCE_TOO_LARGE = (
    "Rounding alone changes the results so much that a real difference could go undetected. Try a "
    "wider dtype or a larger batch."
)


@dataclass
class Trial:
    """The runs of one split, and what `evaluate` has concluded from them.

    Attributes:
        noisy: The whole batch with added rounding errors; empty until that is needed.
        unjudged: What neither agrees nor clearly differs.
    """

    runner: Runner
    split: Split
    ranks: list[Run]
    whole: Run
    noisy: Run = field(default_factory=Run)
    comparisons: list[Comparison] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def starts_from_loss(self) -> bool:
        return self.runner.follows_losses and bool(self.whole.losses)

    @property
    def failed(self) -> list[Comparison]:
        return [each for each in self.comparisons if not each.ok]

    def evaluate(self) -> None:
        self.comparisons, self.unjudged, self.notes = [], [], []
        self._compare_gradients()
        self._compare_outputs()
        self._compare_state()
        self._compare_attributes()
        self.unjudged += self._find_uncompared()

    def compute_tolerance(self, expected: Tensor, noisy: Tensor | None) -> float:
        """How much a value of the forward pass may differ. `noisy` is that of the noisy run."""
        is_exact = not (expected.is_floating_point() or expected.is_complex())
        floor = 0 if is_exact else self.whole.epsilon ** (2 / 3) * compute_magnitude(expected)
        return floor + _estimate_rounding(expected, noisy)

    def compute_relative_gradient_error(self) -> float:
        """The norm of the error in all parameters' gradients, relative to that of the gradients."""
        norms = [((a - b).norm().item(), b.norm().item()) for _, a, b in self._pair_gradients()]
        error, norm = (math.hypot(*(pair[index] for pair in norms)) for index in range(2))
        return error / norm if norm else math.inf

    def _add(self, kind: str, key: Key, difference: float, tolerance: float) -> None:
        comparison = Comparison(self.split, kind, key[0], _format_key(key), difference, tolerance)
        self.comparisons.append(comparison)

    def _pair_gradients(self) -> Iterator[tuple[Key, Tensor, Tensor]]:
        """The sum of the ranks' gradients, and the whole batch's. A missing one counts as zero."""
        for key in dict.fromkeys(key for run in (self.whole, *self.ranks) for key in run.gradients):
            parts = [upcast_on_host(x.gradients[key]) for x in self.ranks if key in x.gradients]
            expected = self.whole.gradients.get(key)
            expected = torch.zeros_like(parts[0]) if expected is None else upcast_on_host(expected)
            yield key, sum(parts, torch.zeros_like(expected)), expected

    def _compare_gradients(self) -> None:
        whole, noisy = self.whole, self.noisy
        # Gradients get a larger tolerance than outputs, since a value that rounds across the kink
        # of a ReLU changes them by a step. That almost never happens in float64.
        power = 1 / 2 if whole.gradient_epsilon == torch.finfo(torch.float64).eps else 1 / 3
        relative = max(whole.gradient_epsilon**power, whole.epsilon)
        gradients = [*whole.gradients.values(), *whole.input_gradients.values()]
        largest = max(map(compute_magnitude, gradients), default=0)

        def compare(key: Key, actual: Tensor, expected: Tensor, noisy: Tensor | None) -> None:
            scale = max(compute_magnitude(expected), _MIN_GRADIENT_SCALE * largest)
            tolerance = relative * scale + _estimate_rounding(expected, noisy)
            self._add("gradient", key, compute_difference(actual, expected), tolerance)
            if self.starts_from_loss and tolerance > _MAX_GRADIENT_TOLERANCE * largest:
                self.unjudged.append(_TOLERANCE_TOO_LARGE)

        for key, actual, expected in self._pair_gradients():
            compare(key, actual, expected, noisy.gradients.get(key))
        for key, expected in whole.input_gradients.items():
            actual = torch.cat([x.input_gradients[key] for x in self.ranks], self.runner.batch.dim)
            compare(key, actual, expected, noisy.input_gradients.get(key))
        if self.starts_from_loss and not largest:
            self.unjudged.append("The loss gives no parameter a gradient on this batch.")
        if not all(gradient.isfinite().all() for gradient in whole.gradients.values()):
            self.unjudged.append("Some gradients are not finite, on the whole batch too.")

    def _compare_outputs(self) -> None:
        whole, ranks, gradients_agree = self.whole, self.ranks, not self.failed
        for name, names in match_names(whole.outputs, [run.outputs for run in ranks]).items():
            expected, parts = whole.outputs[name], [ranks[r].outputs[n] for r, n in names.items()]
            tolerance = self.compute_tolerance(expected, self.noisy.outputs.get(name))
            joined = parts[0] if len(parts) == 1 else concatenate_parts(parts, expected.shape)
            difference = compute_difference(joined, expected)
            if joined is None and [part.shape for part in parts] == [expected.shape] * len(ranks):
                difference = max(compute_difference(part, expected) for part in parts)
                if difference > tolerance and name in whole.losses and not self.starts_from_loss:
                    continue  # It is judged together with its gradient.
                if difference > tolerance:
                    difference = self._compare_reduced(name, parts, tolerance, gradients_agree)
            if not math.isnan(difference):
                self._add("output", ("", name), difference, tolerance)
            if tolerance > _MAX_OUTPUT_TOLERANCE * compute_magnitude(expected):
                self.unjudged.append(_TOLERANCE_TOO_LARGE)

    def _compare_reduced(
        self, name: str, parts: list[Tensor], tolerance: float, gradients_agree: bool
    ) -> float:
        """The difference of an output that has no batch dimension and differs between ranks.

        It is NaN if the output goes to `notes` or `unjudged` instead.
        """
        whole, expected, size = self.whole, self.whole.outputs[name], len(parts)

        def compare(weights: list[float]) -> float:
            # The mean of a rank without samples is NaN, so a weight of zero skips the part.
            terms = (w * upcast_on_host(x) for w, x in zip(weights, parts, strict=True) if w)
            return compute_difference(sum(terms, torch.zeros(())), expected)

        of_average, of_sum, of_scaled = (compare([size**power] * size) for power in (-1, 0, -2))
        of_weighted = compare([count / sum(self.split) for count in self.split])
        if name in whole.losses and (of_average <= tolerance or not gradients_agree):
            return of_average
        if name in whole.losses and min(of_sum, of_weighted, of_scaled) <= tolerance:
            self.notes.append(
                f"`{name}` has the right gradient, but its average over the ranks is not the value "
                "that one process would log."
            )
        elif name in whole.losses:
            self.unjudged.append(
                f"`{name}` depends on the split, although its gradient does not on this batch."
            )
        elif name not in whole.differentiable and min(of_average, of_sum, of_weighted) <= tolerance:
            return min(of_average, of_sum, of_weighted)  # a metric, such as an accuracy or a count
        elif name in whole.differentiable and not gradients_agree:
            return max(compute_difference(part, expected) for part in parts)
        else:
            self.unjudged.append(
                f"`{name}` has no batch dimension and differs between the ranks. Whether that "
                "matters depends on how it is used, so pass your loss as `loss=`."
            )
        return math.nan

    def _compare_state(self) -> None:
        whole, ranks = self.whole.state, [run.state for run in self.ranks]
        keys = dict.fromkeys(key for state in (whole, *ranks) for key in state)
        # All runs share one tensor for a parameter that none of them has changed.
        changed = [key for key in keys if any(x.get(key) is not whole.get(key) for x in ranks)]
        inexact = {key for key in changed if key in whole and whole[key].is_floating_point()}
        # A running mean can be zero but for rounding, so a module's buffers share one scale.
        scales: dict[str, float] = {}
        for key in inexact:
            scales[key[0]] = max(scales.get(key[0], 0), compute_magnitude(whole[key]))
        for key in changed:
            floor = self.whole.epsilon ** (2 / 3) * scales[key[0]] if key in inexact else 0
            rounding = _estimate_rounding(whole.get(key), self.noisy.state.get(key))
            difference = max(compute_difference(x.get(key), whole.get(key)) for x in ranks)
            self._add("buffer", key, difference, floor + rounding)

    def _compare_attributes(self) -> None:
        """One step cannot show whether a plain attribute is state, or is only logged."""
        per_rank_names = []
        for key, expected in self.whole.attributes.items():
            if key in self.whole.differentiable and self.runner.program.is_loss:
                continue  # If it matters, it has changed the gradient of the loss.
            values = [run.attributes.get(key) for run in self.ranks]
            tolerance = self.compute_tolerance(expected, self.noisy.attributes.get(key))
            if all(compute_difference(each, expected) <= tolerance for each in values):
                continue
            parts = [each for each in values if each is not None]
            is_size = all(x.dtype == torch.int64 and not x.dim() for x in (expected, *parts))
            if (is_size and sum(parts) == expected) or any(
                x.shape != expected.shape for x in parts
            ):
                per_rank_names.append(_format_key(key))
            else:
                self.unjudged.append(
                    f"The attribute `{_format_key(key)}` depends on the split. That does no harm "
                    "if it is only logged. If it enters your loss, pass `loss=`. If later steps "
                    "read it, make it a buffer."
                )
        if per_rank_names:
            self.notes.append(
                f"Each rank keeps or counts only its own samples in `{per_rank_names[0]}`. If "
                "later steps read such an attribute, as in a memory bank, they depend on the split."
            )

    def _find_uncompared(self) -> Iterator[str]:
        """What the comparisons cannot cover."""
        whole, ranks = self.whole, self.ranks
        for name in whole.unreadable:
            yield f"verify cannot look into `{name}`. Return its tensors from `forward=`."
        matches = match_names(whole.outputs, [run.outputs for run in ranks]).values()
        for rank, run in enumerate(ranks):
            names = run.outputs.keys() - {each.get(rank) for each in matches}
            in_loss = run.differentiable if self.runner.program.is_loss else set()
            keys = (key for key in run.attributes.keys() - whole.attributes if key not in in_loss)
            for name in sorted({*names, *map(_format_key, keys)}):
                yield (
                    f"`{name}` exists on a rank but not for the whole batch, so it could not be "
                    "compared. If it enters your loss, pass `loss=`."
                )
        if not any(map(compute_magnitude, [*whole.outputs.values(), *whole.gradients.values()])):
            yield (
                "On this batch, every output and gradient is empty, zero or infinite, so no "
                "difference could show. Pass another batch, or return earlier results from "
                "`forward=`."
            )
        for key, term in whole.trace.terms.items() if self.runner.is_perturbed else ():
            parts = [run.trace.terms[key] for run in ranks if key in run.trace.terms]
            is_local = min((x.input_size for x in parts), default=0) < term.input_size
            is_per_sample = any(x.output_size != term.output_size for x in parts)
            if term.contribution == 0 and is_local and not is_per_sample:
                yield (
                    f"`{term.name}` at {term.site} reduces one rank's samples, and adds zero to "
                    "the loss on this batch, so its weight could not be compared. Use a batch and "
                    "a coefficient that make it nonzero, or reduce it with `syncnorm.functional`."
                )


def _format_key(key: Key) -> str:
    return ".".join(filter(None, key))


def _estimate_rounding(expected: Tensor | None, noisy: Tensor | None) -> float:
    """How much rounding may explain. It grows with the depth of the model."""
    rounding = compute_difference(noisy, expected)
    return _ROUNDING_MARGIN * rounding if math.isfinite(rounding) else 0
