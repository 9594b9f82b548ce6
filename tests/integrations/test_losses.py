"""Other people's unedited losses and modules, under DDP on 6 + 2 samples, against one process.

Each case builds a model whose forward returns the loss. With `synchronized=False` it is the plain
model: the oracle on the whole batch. On the split batch it must differ, or the test proves nothing.
"""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm import functional
from tests.support.oracle import create_random_tensor

SIZES = [6, 2]
X, Y = create_random_tensor(8, 5, 6), create_random_tensor(8, 5, 6, seed=1)
TOKENS = torch.randint(16, (8, 7), generator=torch.Generator().manual_seed(0))
IS_TOKEN = torch.arange(7) < torch.tensor([3, 2, 4, 2, 3, 5, 7, 7])[:, None]


class Step(nn.Module):
    def __init__(self, loss, *parts):
        super().__init__()
        self.loss, self.parts = loss, nn.ModuleList(parts)

    def forward(self, *batch):
        return self.loss(*self.parts, *batch)


def create_two_view_case(criterion, synchronized):
    def compute_loss(encoder, criterion, x, y):
        return criterion(encoder(x.flatten(1)), encoder((x + y).flatten(1)))

    criterion = syncnorm.whole_batch(criterion) if synchronized else criterion
    return Step(compute_loss, nn.Linear(30, 4), criterion).double(), (X, Y)


def create_nt_xent_case(synchronized):
    from lightly.loss import NTXentLoss

    return create_two_view_case(NTXentLoss(), synchronized)


def create_barlow_twins_case(synchronized):
    from lightly.loss import BarlowTwinsLoss

    return create_two_view_case(BarlowTwinsLoss(), synchronized)


def create_vicreg_case(synchronized):
    from lightly.loss import VICRegLoss

    return create_two_view_case(VICRegLoss(), synchronized)


def create_batch_dice_case(synchronized):
    from monai.data import MetaTensor
    from monai.losses import DiceLoss

    def compute_loss(network, criterion, x, y):
        return criterion(network(MetaTensor(x)), MetaTensor((y > 0.5).double()))

    criterion = DiceLoss(batch=True, sigmoid=True)
    criterion = syncnorm.whole_batch(criterion) if synchronized else criterion
    return Step(compute_loss, nn.Conv1d(5, 5, 1), criterion).double(), (X, Y)


def create_module_case(
    module, synchronized, unpack=lambda result: (result, 0), dtype=torch.float64, **options
):
    """`module` between two linear layers. `unpack` finds the output and any loss in its result."""
    mean = functional.mean if synchronized else torch.mean

    def compute_loss(first, module, last, x, y):
        output, module_loss = unpack(module(first(x)))
        return mean((last(output) - y).square()) + module_loss

    model = Step(compute_loss, nn.Linear(6, 6), module, nn.Linear(6, 6)).to(dtype)
    if synchronized:
        syncnorm.convert(model, whole_batch={type(module): options})
    return model, (X.to(dtype), Y.to(dtype))


def create_codebook_case(synchronized):
    from vector_quantize_pytorch import VectorQuantize

    # It starts from k-means of random samples, and replaces unused codes by random samples.
    options = {"kmeans_init": True, "threshold_ema_dead_code": 2, "sync_codebook": False}
    module = VectorQuantize(6, codebook_size=16, **options)
    return create_module_case(module, synchronized, lambda result: result[::2], torch.float32)


def create_act_norm_case(synchronized):
    from normflows.flows import ActNorm

    return create_module_case(
        ActNorm((5, 6)), synchronized, lambda result: (result[0], -0.01 * result[1].sum())
    )


def create_quantization_observer_case(synchronized):
    from torch.ao.quantization import FakeQuantize

    return create_module_case(FakeQuantize(), synchronized, dtype=torch.float32)


def create_equivariant_batch_norm_case(synchronized):
    from e3nn.nn import BatchNorm

    return create_module_case(BatchNorm("3x0e + 1x1o"), synchronized)


def create_language_model(compute_loss):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, initializer_range=0.5, experts_implementation="eager")
    labels = TOKENS.masked_fill(~IS_TOKEN, -100)
    return Step(compute_loss, MixtralForCausalLM(config)), (TOKENS, IS_TOKEN.long(), labels)


def create_token_mean_case(synchronized):
    model, batch = create_language_model(lambda lm, x, mask, y: lm(x, mask, labels=y).loss)
    if synchronized:
        lm = model.parts[0]
        lm.loss_function = syncnorm.whole_batch(lm.loss_function)
    return model, batch


def create_token_mean_by_hand_case(synchronized):
    def compute_loss(lm, x, mask, y):
        if not synchronized:
            return lm(x, mask, labels=y).loss
        losses = F.cross_entropy(lm(x, mask).logits[:, :-1].mT, y[:, 1:], reduction="none")
        return functional.mean(losses, mask=mask[:, 1:])

    return create_language_model(compute_loss)


def create_expert_balance_case(synchronized):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    balance = (
        syncnorm.whole_batch(load_balancing_loss_func) if synchronized else load_balancing_loss_func
    )

    def compute_loss(lm, x, mask, y):
        output = lm(x, mask, output_router_logits=True)
        return balance(output.router_logits, 4, 2, mask) + 0 * output.logits.sum()

    return create_language_model(compute_loss)


def create_whole_mixture_of_experts_case(synchronized):
    """The model's own sum of both losses, with no knowledge of how it computes them."""

    def compute_loss(lm, x, mask, y):
        return lm(x, mask, labels=y, output_router_logits=True, use_cache=False).loss

    model, batch = create_language_model(compute_loss)
    if synchronized:
        syncnorm.convert(model, whole_batch={type(model.parts[0]): {"keep": ["router_logits"]}})
    return model, batch


def create_gathered_contrast_case(synchronized):
    def compute_loss(encoder, x, y):
        a, b = encoder(x.flatten(1)), encoder((x + y).flatten(1))
        a, b = (functional.gather(a), functional.gather(b)) if synchronized else (a, b)
        return F.cross_entropy(a @ b.T, torch.arange(len(a)))

    return Step(compute_loss, nn.Linear(30, 4)).double(), (X, Y)


def train_model(case, synchronized, rank=None):
    """The last gradients and the state after three steps; with no `rank`, of one process."""
    torch.manual_seed(0)
    model, batch = case(synchronized)
    if rank is not None:
        torch.manual_seed(rank + 1)
        batch = [each.split(SIZES)[rank] for each in batch]
        # Without the broadcast, rank 0's buffers cannot hide that those of rank 1 have drifted.
        run = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
    else:
        torch.manual_seed(1)
        run = model
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(3):
        optimizer.zero_grad()
        run(*batch).backward()
        optimizer.step()
    grads = [each.grad for each in model.parameters() if each.grad is not None]
    return [*grads, *model.state_dict().values()]


def mark_slow(case):
    """Each rank takes seconds to import the case's library."""
    return pytest.param(case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "case",
    [
        create_gathered_contrast_case,
        create_quantization_observer_case,
        pytest.param(create_batch_dice_case, marks=pytest.mark.torchscript),
        *map(mark_slow, [create_nt_xent_case, create_barlow_twins_case, create_vicreg_case]),
        *map(
            mark_slow,
            [create_codebook_case, create_act_norm_case, create_equivariant_batch_norm_case],
        ),
        *map(
            mark_slow,
            [
                create_token_mean_case,
                create_token_mean_by_hand_case,
                create_expert_balance_case,
                create_whole_mixture_of_experts_case,
            ],
        ),
    ],
)
def test_training_equals_one_process(ranks, case):
    def run_rank(rank):
        warnings.simplefilter("ignore")  # the libraries' own deprecations
        warnings.simplefilter("error", syncnorm.SyncNormWarning)
        return (
            train_model(case, True, rank),
            train_model(case, False, rank),
            train_model(case, False),
        )

    for synchronized, plain, expected in ranks.run(2, run_rank, timeout=400):
        torch.testing.assert_close(synchronized, expected)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(plain, expected, rtol=1e-3, atol=1e-3)
