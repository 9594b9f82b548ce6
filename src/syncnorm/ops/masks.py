"""The open blocks of `syncnorm.masked`, and the mask that they have for a layer."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.ops import validation
from syncnorm.ops.context import NormContext
from syncnorm.ops.recomputation import Originals
from syncnorm.sync.modes import joined
from syncnorm.torch_internals.compiler import assume_constant_result, is_exporting


class Block(NamedTuple):
    """An open `syncnorm.masked` block."""

    contexts: Collection[NormContext]
    mask: Tensor
    fit: Callable[[NormContext, Tensor, Tensor], Tensor | None]  # (context, mask, x) to a mask
    for_joined_batch: bool  # whether it was opened inside `syncnorm.whole_batch`


# A mask belongs to one batch, and so to the thread that runs it. The innermost block is last.
_blocks: ContextVar[tuple[Block, ...]] = ContextVar("syncnorm.masked", default=())
# A replica's thread cannot see the checkpoints around `syncnorm.DataParallel`.
_blocks_of_replicas: Originals[tuple[Block, ...]] = Originals()


@contextlib.contextmanager
def open_block(block: Block) -> Iterator[None]:
    _mark_contexts(block.contexts)
    _blocks.set((*_blocks.get(), block))
    try:
        yield
    finally:
        _blocks.set(tuple(other for other in _blocks.get() if other is not block))


def _mark_contexts(contexts: Collection[NormContext]) -> None:
    if torch.compiler.is_dynamo_compiling():  # it would defer the assignments to the graph's end
        torch.compiler.disable(_mark_contexts)(contexts)
        return
    for context in contexts:
        context.was_masked = True


def slice_masks(batch_size: int, parts: int, index: int) -> None:
    """On a replica's thread: slice the masks of the whole batch to its samples."""
    copies = tuple(block._replace(mask=block.mask.clone()) for block in _blocks.get())
    _blocks.set(
        tuple(
            block._replace(mask=block.mask.tensor_split(parts)[index])
            if block.mask.shape[:1] == (batch_size,)
            else block
            for block in _blocks_of_replicas.remember(copies, ())
        )
    )


def get_current_mask(context: NormContext, x: Tensor) -> Tensor | None:
    """The mask of the innermost block that is open for `context`, fitted to `x`."""
    block = next((block for block in reversed(_blocks.get()) if context in block.contexts), None)
    if block is None:
        return None
    if joined.active and not block.for_joined_batch:
        reason = "it runs on the joined batch, but the mask of `syncnorm.masked` is the local one"
        advice = "Pass the mask to the function of `whole_batch`, and open the block in there"
        raise SyncNormError(context.format_error(f"{reason}. {advice}"))
    validation.check_input(context, x)
    return block.fit(context, block.mask, x)


def may_have_mask(context: NormContext) -> bool:
    """Compiled code asks for the mask at each call. An export must not hold that operator."""
    return context.was_masked and (not is_exporting() or is_in_a_block(context.key))


@assume_constant_result
def is_in_a_block(key: int) -> bool:
    """It takes a key, because PyTorch 2.11's Dynamo cannot pass it a context."""
    return any(NormContext.find_by_key(key) in block.contexts for block in _blocks.get())
