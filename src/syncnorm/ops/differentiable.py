"""A norm in PyTorch operators, around statistics that are already known.

Compilation, `torch.func`, dispatch modes and higher derivatives all use these formulas.

The statistics are computed without autograd. To restore their gradient, we add a term whose value
is zero and whose backward sums gradients over the ranks. Let u be the input minus the mean, in
standard deviations. The statistics depend on a rank's values only through the sums of u and of u^2,
which we call the rank's `contribution`. `Exchange` turns that into the term, called `change`: how
much the averages of u and u^2 over all ranks would move if the inputs did.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from syncnorm import messages
from syncnorm.backends.activations import activate
from syncnorm.backends.operands import (
    Operands,
    broadcast_to_input,
    get_compute_dtype,
    sum_by_channel,
    zero_padding,
)
from syncnorm.ops.call import BACKWARD, FORWARD, SECOND

# Rows of a table. A mean takes two: its rounded value, and the rounding error.
MEAN, SOURCE_MEAN, INVSTD, TABLE_ROWS = 0, 2, 4, 5
Table = Tensor | Sequence[Tensor]
_TRANSPOSED = {FORWARD: BACKWARD, BACKWARD: SECOND, SECOND: BACKWARD}


def create_table(statistics: Tensor, source: Tensor, x: Tensor) -> Tensor:
    """`create_table_rows` for vectors with the layout of `syncnorm.messages`, as one tensor."""
    (mean, invstd), dtype = messages.split_values(statistics), get_compute_dtype(x)
    mean_rows = _split_mean(mean, dtype)
    source_rows = (
        mean_rows if source is statistics else _split_mean(messages.split_values(source)[0], dtype)
    )
    return torch.stack([*mean_rows, *source_rows, invstd]).to(dtype).to(x.device)


def create_table_rows(mean: Tensor, source_mean: Tensor, invstd: Tensor, x: Tensor) -> list[Tensor]:
    """Statistics in the precision of the data. Inductor would repeat float64 for each element."""
    dtype = get_compute_dtype(x)
    mean_rows = _split_mean(mean, dtype)
    source = mean_rows if source_mean is mean else _split_mean(source_mean, dtype)
    return [row.to(dtype).to(x.device) for row in (*mean_rows, *source, invstd)]


def _split_mean(mean: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rounded = mean.detach().to(dtype).to(mean.dtype)
    return rounded, mean - rounded


def compute_contribution(operands: Operands, table: Table) -> Tensor:
    u = zero_padding(_standardize(operands, table, SOURCE_MEAN), operands.mask)
    return torch.cat([sum_by_channel(each, operands.per_sample) for each in (u, u * u)], -1)


def compute_output(operands: Operands, table: Table, change: Tensor | None) -> Tensor:
    """Without a `change`, the gradient flows through `table` alone."""
    u = _standardize(operands, table, MEAN)
    scale, shift = (None if t is None else t.to(u.dtype) for t in (operands.weight, operands.bias))
    if change is not None:
        mean, squares = change.chunk(2, -1)
        rescale = (1 + squares - mean * mean).rsqrt()
        scale = rescale if scale is None else rescale * scale
        shift = -mean * scale if shift is None else shift - mean * scale
    z = u if scale is None else u * broadcast_to_input(scale, u)
    return apply_epilogue(z if shift is None else z + broadcast_to_input(shift, u), operands)


def apply_epilogue(z: Tensor, operands: Operands) -> Tensor:
    """Everything after the norm itself.

    Padding may have overflowed, which would give the activation a gradient of NaN. So it is set to
    zero first, and every activation keeps a zero.
    """
    if operands.residual is not None:
        z = z + operands.residual
    return activate(zero_padding(z, operands.mask), operands.activation).to(operands.x.dtype)


def apply_corrections(operands: Operands, r: Tensor, d: Tensor) -> Operands:
    """With the scale and shift of `(normalized * r + d) * weight + bias` as weight and bias."""
    weight, bias = operands.weight, operands.bias
    if weight is not None:
        r, d = r * weight, d * weight
    return operands._replace(weight=r, bias=d if bias is None else d + bias)


def get_message_units(invstd: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The factors from the gradient of a change to a backward message, and back from their sum.

    A change is measured in standard deviations, and is an average over `count` values.
    """
    invstd = invstd + (invstd == 0)  # it is zero where no rank has values
    unit = torch.cat([invstd, invstd * invstd], -1)
    return unit, (unit * count.clamp(min=1)).reciprocal()


def get_message_factors(statistics: Tensor, source: Tensor, direction: str) -> Tensor:
    """`get_message_units` as two rows: the factor before an exchange, and the one after it."""
    units = get_message_units(messages.split_values(statistics)[1], messages.get_count(source))
    return torch.stack(units if direction == BACKWARD else units[::-1])


def upcast_input(operands: Operands) -> Tensor:
    """In at least float32, with padding set to zero so that no NaN enters a gradient."""
    return zero_padding(operands.x.to(get_compute_dtype(operands.x)), operands.mask)


def _standardize(operands: Operands, table: Table, row: int) -> Tensor:
    x = upcast_input(operands)
    return (
        x - broadcast_to_input(table[row], x) - broadcast_to_input(table[row + 1], x)
    ) * broadcast_to_input(table[INVSTD], x)


class Route(Protocol):
    """How the gradient of one call reaches the other ranks."""

    def exchange(self, vector: Tensor, direction: str) -> Tensor:
        """A linear map of all ranks' vectors. SECOND is the transpose of BACKWARD."""

    def raise_vmap_error(self) -> NoReturn: ...


def create_change(local_sums: Tensor, route: Route, operands: Operands | None = None) -> Tensor:
    """Zeros, whose gradient goes through `route` to this rank's contribution.

    With `operands`, this rank joins that exchange even if only its weight, bias or residual needs
    a gradient.
    """
    others = (None, None, None) if operands is None else operands[1:4]
    zeros: Tensor = Exchange.apply(local_sums, FORWARD, route, *others)
    return zeros


class Exchange(torch.autograd.Function):
    """The exchange as a linear map, whose derivative is the same map in the other direction."""

    @staticmethod
    def forward(
        vector: Tensor,
        direction: str,
        route: Route,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        if direction == FORWARD:
            return torch.zeros_like(vector)
        return route.exchange(vector, direction)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        # The route's tensors are not saved, because saved-tensor hooks may round them.
        ctx.direction, ctx.route = inputs[1], inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run: Any = Exchange.forward if torch.compiler.is_compiling() else Exchange.apply
        return run(grad, _TRANSPOSED[ctx.direction], ctx.route, None, None, None), *[None] * 5

    @staticmethod
    def vmap(info: Any, in_dims: Any, vector: Tensor, _: str, route: Route, *__: Any) -> NoReturn:
        route.raise_vmap_error()
