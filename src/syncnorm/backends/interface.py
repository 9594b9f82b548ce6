"""The interface of a backend. `syncnorm.messages` gives the layout of the vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncnorm.backends.operands import Operands, as_float64
from syncnorm.messages import FLAGS

Tensors = Sequence[Any]  # x, weight, bias, residual and mask; all but x may be None


class Running(NamedTuple):
    """Buffers to update in place: float32 or float64 statistics and an int64 counter.

    A momentum of None averages over all batches, with weight 1 / (counter + 1); without a counter
    it leaves the statistics as they are.
    """

    mean: Tensor
    var: Tensor
    counter: Tensor | None
    momentum: float | None


def copy_running(running: Running) -> Tensor:
    """A copy of the running mean, variance and counter, as three float64 rows."""
    rows = torch.broadcast_tensors(running.mean, running.var, running.counter)
    return torch.stack([as_float64(row) for row in rows])


class NormConfig(NamedTuple):
    """What a prepared norm depends on, besides the metadata of its tensors."""

    eps: float
    uses_batch_statistics: bool = True  # if false, it normalizes with the running statistics
    message_count: int = 1  # the upper bound on the rows that `apply` gets: the number of ranks
    differentiable: bool = True  # whether gradients flow through the statistics
    group_size: int = 1  # consecutive channels that share statistics, with `per_sample` operands
    renorm_limits: tuple[float, float, int] | None = None  # max_scale, max_shift, warmup_steps


class PreparedNorm(ABC):
    """The four steps of one `NormConfig`, prepared for tensors of fixed metadata.

    It computes the results of the `Backend` methods and the same messages, with less host time. It
    gets only validated, dense and addressable tensors with the shapes, strides, dtypes and device
    that it was prepared for, and on an accelerator that device is the current one. It knows no
    transport and keeps no tensor of the input's size. Several layers, threads and streams may use
    one instance at once. A message is valid until the next step on the same thread and stream.

    `tensors` are x, weight, bias, residual and mask. In backward they are the saved ones, so the
    residual is None if it was only added, and is the output if `Activation.saves_output` is set.
    """

    @abstractmethod
    def reduce(self, tensors: Tensors, tag: int, without_grad: bool) -> Tensor:
        """The forward message. It is not called unless `uses_batch_statistics` is set."""

    @abstractmethod
    def apply(
        self,
        tensors: Tensors,
        messages: Tensor | None,
        running: Running | None,
        updates: bool,
        error_counts: Tensor | None,
        saves_state: bool,
    ) -> tuple[Tensor, int, Any]:
        """Merge the messages, update `running` if `updates` is set, and normalize.

        `messages` is contiguous: the stacked messages of the ranks, or the local message itself
        without a transport. It is None unless `uses_batch_statistics` is set. Accelerators count
        flags in `error_counts`, which is None on the CPU and for running statistics.

        Returns:
            The output, which is no view; the flags of `merge_moments`, or 0 on an accelerator; and
            the state for backward, which may be None unless `saves_state` is set. The state may
            serve several backward passes.
        """

    @abstractmethod
    def reduce_gradients(
        self, tensors: Tensors, grad: Tensor, state: Any, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
        """The backward message, the gradients of weight and bias, and the next step's `grad`.

        `grad` has the dtype and layout of x. The result may be `grad` itself, or the gradient
        before the activation. The step is skipped if the statistics are constants, no parameter
        needs a gradient and `Activation.saves_output` is not set.
        """

    @abstractmethod
    def compute_input_gradient(
        self,
        tensors: Tensors,
        grad: Tensor,
        state: Any,
        messages: Tensor | None,
        expected_tag: int,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of x and, unless `tensors` has None for it, of the residual.

        `messages` is None unless `differentiable` is set. On an accelerator it holds one message:
        the sum over the ranks. If its tag is not `expected_tag`, the gradient of x is NaN, and
        that is counted in `error_counts`. On the CPU it holds contiguous rows to add up.
        """

    @abstractmethod
    def export_state(self, state: Any) -> tuple[Tensor, Tensor | None]:
        """For second derivatives and checkpoints: the state as the `Backend` methods take it.

        Returns the statistics of each channel (see `syncnorm.messages`), and with `renorm_limits`
        the running mean, variance and counter from before the call as three float64 rows.
        """


class Backend(ABC):
    """Four passes over the data, and the per-channel steps between them.

    No method writes to its inputs (except buffers and `error_counts`) or reads a device value
    on the host. Results are fresh tensors, not views, and equal inputs give equal bits. Padding,
    whatever it holds, enters no sum and comes out as zero. Operands are dense, and gradients come
    in the dtype and layout of `x`. `error_counts` is an int64 vector that counts flags.

    With `per_sample` operands, every message and all statistics are contiguous (N, width)
    matrices, and the gradients of weight and bias are summed over the samples. Merged statistics
    have one set of flags for all samples, ONE_VALUE if the largest count is one, and `running` gets
    the average over the samples that have two values or more.
    """

    name: str

    @abstractmethod
    def compute_moments(self, operands: Operands, tag: int, without_grad: bool) -> Tensor:
        """The forward message of the real values. With none, count, mean and m2 are zero."""

    @abstractmethod
    def merge_moments(
        self, gathered: Tensor, eps: float, running: Running | None, error_counts: Tensor | None
    ) -> Tensor:
        """Merge contiguous forward messages into statistics, and update `running` if safe.

        The update is skipped when the count is zero, or one of these flags is set:

        - DESYNCHRONIZED: the tags differ or are NaN. The other two are then left unset.
        - ONE_VALUE: the count is one.
        - NON_FINITE: `running` is not None, and its dtype cannot hold a mean or unbiased variance.

        The inverse deviation is NaN in a channel whose variance is not finite, and in all channels
        after a tag mismatch, so that the output shows it. With `error_counts`, it may leave the
        first two numbers of the statistics undefined, since the host does not read them then.
        """

    @abstractmethod
    def convert_running_statistics(self, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        """Statistics that hold a copy of running ones, with a count of zero."""

    @abstractmethod
    def normalize(self, operands: Operands, statistics: Tensor) -> Tensor:
        """The output, in the dtype and layout of `x`."""

    @abstractmethod
    def reduce_gradients(
        self, operands: Operands, grad: Tensor, statistics: Tensor, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The backward message, and the local gradients of weight and bias in their dtypes."""

    @abstractmethod
    def compute_input_gradient(
        self,
        operands: Operands,
        grad: Tensor,
        statistics: Tensor,
        source: Tensor,
        gathered: Tensor | None,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of `x` and, if there is one, of the residual.

        `statistics` normalized this rank. `source` are the statistics that this rank's values went
        into (the same ones, when pooled), and the sum of the backward `gathered` is the gradient of
        their mean and variance. Without messages the statistics are constants. Differing tags
        give NaN, and are counted in `error_counts`.
        """

    def prepare(
        self, operands: Operands, running: Running | None, config: NormConfig
    ) -> PreparedNorm | None:
        """A prepared norm for tensors like these, or None to be called through the methods above.

        The operands are dense, and weight, bias and running statistics are contiguous.
        """
        return None

    def read_flags(self, statistics: Tensor) -> int:
        """The flags of statistics that lie on the CPU."""
        return int(statistics.view(-1)[FLAGS])
