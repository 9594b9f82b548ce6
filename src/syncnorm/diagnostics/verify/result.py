"""What `verify` returns."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from syncnorm.diagnostics.findings import Block, Printable, Table

_KINDS = ("output", "gradient", "buffer")


@dataclass(frozen=True)
class Comparison:
    """One tensor of one split, against the same tensor of the whole batch.

    Attributes:
        kind: "output", "gradient" or "buffer". A parameter that forward changes is a buffer here.
        difference: The largest absolute difference.
    """

    split: tuple[int, ...]
    kind: str
    module: str
    name: str
    difference: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.difference <= self.tolerance


@dataclass(repr=False)
class Verification(Printable):
    """True only if every split gave the results of the whole batch, and nothing was left unjudged.

    Attributes:
        module: The path of the first module that differs, or None if none does. It is "" for the
            model itself, "<loss>" for the `loss=` function, and "<name>" for a module that this
            function refers to by that name.
        module_type: The name of its class.
        difference: The largest absolute difference there. Infinite if a rank raised or hung.
        problem: What was seen there.
        cure: What to change. It starts with `cured_by`, if that is not empty.
        splits: The samples on each rank, for each split that was run. The last is the one that
            differs, if any does.
        float64: Whether the model ran in float64, rather than in its own dtypes.
        comparisons: Every tensor that was compared.
        notes: What limits the result.
        cured_by: The changes that removed every difference on a copy and kept the outputs of one
            process, or "" if none did.
        unjudged: What `verify` could not judge, and why.
        compared_loss: Whether the gradient of a loss was compared.
    """

    module: str | None = None
    module_type: str = ""
    difference: float = 0.0
    problem: str = ""
    cure: str = ""
    splits: list[tuple[int, ...]] = field(default_factory=list)
    float64: bool = True
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cured_by: str = ""
    unjudged: tuple[str, ...] = ()
    compared_loss: bool = False

    def __bool__(self) -> bool:
        return self.verdict == "PASSED"

    @property
    def verdict(self) -> str:
        """One of "PASSED", "FAILED" and "INCONCLUSIVE"."""
        if self.module is not None:
            return "FAILED"
        return "INCONCLUSIVE" if self.unjudged else "PASSED"

    @property
    def reason(self) -> str:
        """Why the verdict is what it is, in a sentence or two."""
        if self.module is not None:
            roots = {"": f"the own code of {self.module_type}", "<loss>": "the loss function"}
            location = roots.get(self.module, f"'{self.module}' ({self.module_type})")
            return f"The first difference is in {location}. {self.problem}"
        if self.unjudged:
            return self.unjudged[0]
        if self.compared_loss:
            return "The gradient of the loss, averaged as DDP averages it, is that of one process."
        return "The model agrees with one process. To test your loss too, pass it as `loss=`."

    def to_dict(self) -> dict[str, Any]:
        """The attributes, `ok`, `verdict` and `reason`, as plain Python values."""
        return {"ok": bool(self), "verdict": self.verdict, "reason": self.reason, **asdict(self)}

    def _get_blocks(self) -> list[Block]:
        blocks: list[Block] = [self._format_headline(), self.reason]
        if self.cure:
            blocks.append(f"{'Cure' if self.cured_by else 'Cure, not tried'}: {self.cure}")
        if self.module is None:
            blocks += self.unjudged[1:]
        if rows := [row for kind in _KINDS if (row := self._create_row(kind))]:
            header = ("compared", "within tolerance", "worst", "difference", "tolerance")
            blocks.append(Table(header, rows, right_aligned=(1, 3, 4)))
        return [*blocks, *(f"Note: {note}" for note in self.notes)]

    def _format_headline(self) -> str:
        if self.verdict == "INCONCLUSIVE":
            return "INCONCLUSIVE: verify could not judge everything."
        splits = [" + ".join(map(str, split)) for split in self.splits]
        batch = f"a batch of {sum(self.splits[-1])}" + (" in float64" if self.float64 else "")
        if self.verdict == "FAILED":
            return f"FAILED: {batch} gives different results whole and split as {splits[-1]}."
        return (
            f"PASSED: {batch} gives the same results whole and split as {' and as '.join(splits)}."
        )

    def _create_row(self, kind: str) -> list[str] | None:
        compared = [each for each in self.comparisons if each.kind == kind]
        if not compared:
            return None
        worst = max(compared, key=lambda each: each.difference / (each.tolerance or math.ulp(0)))
        total = len({each.name for each in compared})
        passed = total - len({each.name for each in compared if not each.ok})
        numbers = (f"{number:.1e}" for number in (worst.difference, worst.tolerance))
        return [f"{kind}s", f"{passed} of {total}", worst.name, *numbers]
