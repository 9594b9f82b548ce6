"""Random models for `torch.compile`, against their definition in float64 on the joined data."""

import contextlib
import copy
import random
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.norms import fill_running_statistics
from tests.support.oracle import (
    ACTIVATIONS,
    assert_close,
    compute_reference,
    compute_reference_whitening,
    create_random_tensor,
    zero_padding,
)
from tests.support.split import randomize_parameters

CHANNELS, LENGTH = 4, 6


class Whiten(nn.Module):
    """Each has a name. Without one, all would be one layer that a checkpoint calls repeatedly."""

    name = None

    def forward(self, x, mask=None):
        mask = None if mask is None else mask[:, None]
        return syncnorm.functional.whiten(x, (0, *range(2, x.dim())), mask=mask, name=self.name)


# Each makes a layer from its activation, and lists the dimensions along which ranks may split.
NORMS = {
    "batch": (lambda a: syncnorm.SyncBatchNorm(CHANNELS, activation=a), (0, 2)),
    "average": (lambda a: syncnorm.SyncBatchNorm(CHANNELS, momentum=None, activation=a), (0, 2)),
    "renorm": (
        lambda a: fill_running_statistics(syncnorm.SyncBatchRenorm(CHANNELS, activation=a)),
        (0, 2),
    ),
    "ghost": (lambda a: syncnorm.SyncBatchNorm(CHANNELS, momentum=None, ghost_batch=3), (0,)),
    "group": (lambda a: syncnorm.SyncGroupNorm(2, CHANNELS, activation=a), (2,)),
    "instance": (lambda a: syncnorm.SyncInstanceNorm(CHANNELS, affine=True), (2,)),
    "whiten": (lambda a: Whiten(), (0, 2)),
}


class Block(nn.Module):
    """Two norms around a linear map, one after the other or side by side, plus the input."""

    def __init__(self, first, second, side_by_side):
        super().__init__()
        self.first, self.second, self.side_by_side = first, second, side_by_side
        self.mixing = nn.Parameter(create_random_tensor(CHANNELS, CHANNELS) / 2)

    def forward(self, x, mask, apply):
        y = self.mixing @ apply(self.first, x, mask).tanh()
        if self.side_by_side:
            return x + y * apply(self.second, x.sin(), mask)
        return x + apply(self.second, y, mask).sin()


def permute_memory(x, order):
    """`x` with its dimensions in this order in memory. Its gradient gets that layout too."""
    permuted = x.permute(order)
    dense = permuted.flatten().clone().view(permuted.shape)
    return dense.permute([order.index(dim) for dim in range(x.dim())])


def apply_definition(layer, x, mask):
    if isinstance(layer, Whiten):
        return compute_reference_whitening(x, (0, 2), mask)
    if layer.training or getattr(layer, "running_mean", None) is None:
        return compute_reference(layer, x, mask)
    buffers = layer.running_mean, layer.running_var
    z = nn.functional.batch_norm(x.contiguous(), *buffers, layer.weight, layer.bias, eps=layer.eps)
    return zero_padding(ACTIVATIONS[layer.activation](z), mask)


@contextlib.contextmanager
def prefer_oldest_graph():
    """The workaround for a checkpoint that recomputes with a graph compiled after its forward.

    Any model can meet that `CheckpointError`: https://github.com/pytorch/pytorch/issues/166926.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)
    try:
        yield
    finally:
        torch._C._dynamo.eval_frame._set_lru_cache(True)


@dataclass
class Scenario:
    seed: int
    blocks: list  # for each: the names of two norms, an activation, and whether side by side
    dim: int
    sizes: list  # for each step, what each of two ranks holds of `LENGTH`
    mask: str | None  # "argument" or "block"
    checkpoint: str | None  # "inside", "inside, reentrant", "outside" or "outside, reentrant"
    dynamic: bool | None
    compiled: tuple  # for each rank
    one_backward: bool  # for the forwards of all steps
    training: bool = True
    unit_dims: tuple = ()  # where each norm's input gets a further dimension of size 1
    input_order: tuple | None = None  # of the dimensions of each norm's input in memory
    gradient_order: tuple | None = None  # the same for the gradient of its output

    @classmethod
    def draw(cls, seed):
        generator = random.Random(seed)
        choice = generator.choice
        dim, mask = choice([0, 0, 2]), choice([None, None, "argument", "block"])
        names = [name for name, (_, dims) in NORMS.items() if dim in dims]
        names = [name for name in names if mask != "block" or name != "whiten"]
        blocks = [
            (choice(names), choice(names), choice([None, "silu"]), choice([False, True]))
            for _ in range(choice([1, 1, 2]))
        ]
        cuts = [choice([0, 0, 1, 2, 3, 4, LENGTH])] * 2
        cuts[1] = choice([cuts[0], cuts[0], 2, 4])
        placements = [
            None,
            "inside",
            "inside",
            "inside, reentrant",
            "outside",
            "outside, reentrant",
        ]
        scenario = cls(
            seed,
            blocks,
            dim,
            [(cut, LENGTH - cut) for cut in cuts],
            mask,
            choice(placements),
            choice([None, True]),
            choice([(True, True), (True, False), (False, True)]),
            choice([False, True]),
        )
        scenario.training = choice([True, True, False])
        if mask != "block":  # its mask has the dimensions of the model's input
            scenario.unit_dims = choice([(), (), (2,), (3,), (2, 3), (2, 4)])
        dims = range(3 + len(scenario.unit_dims))
        scenario.input_order, scenario.gradient_order = (
            choice([None, tuple(generator.sample(dims, len(dims)))]) for _ in range(2)
        )
        return scenario

    def call_layer(self, layer, x, mask):
        for dim in self.unit_dims:
            x, mask = x.unsqueeze(dim), None if mask is None else mask.unsqueeze(dim - 1)
        y = layer(x if self.input_order is None else permute_memory(x, self.input_order), mask)
        y = y if self.gradient_order is None else permute_memory(y, self.gradient_order)
        for dim in reversed(self.unit_dims):
            y = y.squeeze(dim)
        return y

    def create_model(self):
        blocks = [
            Block(NORMS[first][0](activation), NORMS[second][0](None), side_by_side)
            for first, second, activation, side_by_side in self.blocks
        ]
        model = randomize_parameters(nn.ModuleList(blocks).double())
        for path, module in model.named_modules():
            if isinstance(module, Whiten):
                module.name = path
            elif not self.training and getattr(module, "running_mean", None) is not None:
                fill_running_statistics(module)
        return syncnorm.convert(model, warn=False).train(self.training)

    def create_batch(self, step):
        """Input, mask and the weights of the loss. Each sample keeps three real positions."""
        seed = 10 * self.seed + step
        x, weights = (create_random_tensor(LENGTH, CHANNELS, LENGTH, seed=seed + i) for i in (0, 5))
        mask = (x[:, 0] > 0) | (torch.arange(LENGTH) % 2 == 0)
        return 2 * x + 1, mask if self.mask else None, weights

    def train(self, model, forward, batches):
        outputs, losses = [], []
        for x, mask, weights in batches:
            outputs.append(forward(x.requires_grad_(), mask))
            losses.append((outputs[-1] * weights).sum())
            if not self.one_backward:
                losses.pop().backward()
        if losses:
            sum(losses).backward()
        data = [*outputs, *(x.grad for x, _, _ in batches)]
        groups = data, [each.grad for each in model.parameters()], list(model.buffers())
        return [[tensor.detach().cpu() for tensor in group] for group in groups]

    def run(self, rank, device="cpu", backend="aot_eager"):
        warnings.filterwarnings("ignore", ".*torch.jit.script_method")  # from Inductor's imports
        warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo reads it of its inputs
        torch.compiler.reset()
        model, placement = self.create_model().to(device), self.checkpoint or ""

        def run_checkpointed(function, x, mask, *others):
            return checkpoint(function, x, mask, *others, use_reentrant="reentrant" in placement)

        def blocks(x, mask):
            for block in model:
                if "inside" in placement:
                    x = run_checkpointed(
                        lambda x, mask, block=block: block(x, mask, self.call_layer), x, mask
                    )
                else:
                    x = block(x, mask, self.call_layer)
            return x

        if self.compiled[rank]:
            blocks = torch.compile(blocks, backend=backend, fullgraph=True, dynamic=self.dynamic)

        def forward(x, mask):
            in_block = self.mask == "block"
            with syncnorm.masked(model, mask) if in_block else contextlib.nullcontext():
                mask = None if in_block else mask
                return (
                    run_checkpointed(blocks, x, mask) if "outside" in placement else blocks(x, mask)
                )

        def get_local_part(tensor, sizes):
            if tensor is None:
                return None
            part = tensor.split(sizes, min(self.dim, tensor.dim() - 1))[rank]
            return part.clone(memory_format=torch.contiguous_format).to(device)

        batches = [
            [get_local_part(tensor, sizes) for tensor in self.create_batch(step)]
            for step, sizes in enumerate(self.sizes)
        ]
        with prefer_oldest_graph() if placement == "outside" else contextlib.nullcontext():
            return self.train(model, forward, batches)

    def verify(self, results):
        model = copy.deepcopy(self.create_model())

        def forward(x, mask):
            for block in model:
                x = block(x, mask, apply_definition)
            return x

        batches = [self.create_batch(step) for step in range(len(self.sizes))]
        data, grads, buffers = self.train(model, forward, batches)
        for index, expected in enumerate(data):
            assert_close(torch.cat([each[0][index] for each in results], self.dim), expected)
        for index, expected in enumerate(grads):
            assert_close(sum(each[1][index] for each in results), expected, scale=LENGTH)
        for index, expected in enumerate(buffers):
            for each in results:
                assert_close(each[2][index], expected, torch.float64)
