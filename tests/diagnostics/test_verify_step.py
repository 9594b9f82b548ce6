"""`verify` on whole training steps: losses, state, cures, and what it cannot judge."""

import copy
import functools
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import syncnorm
from syncnorm import convert, functional, verify
from tests.diagnostics.modules import (
    CallsTheFunction,
    Lambda,
    LocalMeanSubtraction,
    wrap_between_norms,
)
from tests.support.oracle import create_random_tensor
from tests.support.vision_jobs import JOBS

X = create_random_tensor(8, 3, dtype=torch.float32)
LABELS = torch.tensor([1, 1, 1, 0, 1, 0, 0, 1])


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def create_classifier(middle=None):
    return convert(wrap_between_norms(middle or nn.Identity()))


def assert_passes(result):
    assert result.verdict == "PASSED", result


def assert_inconclusive(result, text):
    assert (bool(result), result.verdict, result.module) == (False, "INCONCLUSIVE", None), result
    assert text in result.reason
    assert str(result).startswith("INCONCLUSIVE")


def test_mean_loss_fails_on_an_uneven_split_by_the_amount_that_ddp_would_give():
    model = nn.Linear(3, 2).double()

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def gradient(part):
        parts = torch.autograd.grad(
            loss(model, (X.double()[part], LABELS[part])), [*model.parameters()]
        )
        return torch.cat([each.flatten() for each in parts])

    whole, averaged = gradient(slice(8)), (gradient(slice(6)) + gradient(slice(6, 8))) / 2
    result = verify(model, (X, LABELS), loss=loss)
    assert (result.verdict, result.module, result.splits) == ("FAILED", "<loss>", [(6, 2)])
    assert f"off by {(averaged - whole).norm() / whole.norm():.0%}" in result.problem
    assert result.cure.startswith(f"Use {result.cured_by}")
    assert result.cured_by.startswith("`syncnorm.functional.cross_entropy` in place of")
    assert result.notes == ["On this batch, the step agrees if both ranks get as many samples."]
    assert_passes(verify(model, (X, LABELS), loss=loss, splits=[(4, 4)]))
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_loss_must_be_reduced_over_all_ranks(reduce):
    def run(namespace):
        return verify(
            create_classifier(), X, loss=lambda m, x: getattr(namespace, reduce)(m(x) ** 2)
        )

    assert f"`syncnorm.functional.{reduce}`" in run(torch).cure
    assert_passes(result := run(functional))
    assert result.compared_loss


def test_fix_for_ignored_labels_keeps_the_loss_of_one_process():
    labels = torch.tensor([1, 255, 255, 0, 255, 0, 0, 1])

    def verify_with(cross_entropy):
        def loss(model, batch):
            return cross_entropy(model(batch[0]), batch[1], ignore_index=255)

        return verify(nn.Linear(3, 2), (X, labels), loss=loss, splits=[(4, 4)])

    result = verify_with(F.cross_entropy)
    assert result.cure.startswith("Use `syncnorm.functional.cross_entropy`")
    assert "functional.mean" not in str(result)
    assert_passes(verify_with(functional.cross_entropy))


def test_fix_that_changes_the_loss_of_one_process_is_rejected(monkeypatch):
    def average_all_labels(input, target, **options):
        return functional.mean(F.cross_entropy(input, target, reduction="none", **options))

    monkeypatch.setattr(functional, "cross_entropy", average_all_labels)
    batch = X, torch.tensor([1, -100, -100, 0, -100, 0, 0, 1])
    result = verify(nn.Linear(3, 2), batch, loss=lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    assert (result.verdict, "functional.cross_entropy" in result.cured_by) == ("FAILED", False)


def test_distance_to_a_reference_model_fails_although_it_is_zero_now():
    model = nn.Linear(3, 2)
    reference = copy.deepcopy(model).requires_grad_(False)

    def verify_with(mean):
        def loss(model, x):
            return functional.mean(model(x) ** 2) + mean((model(x) - reference(x)) ** 2)

        return verify(model, X, loss=loss)

    result = verify_with(torch.mean)
    assert result.cured_by.startswith("`syncnorm.functional.mean` in place of `mean`"), result
    assert any("once the parameters change" in note for note in result.notes)
    assert_passes(verify_with(functional.mean))


@pytest.mark.parametrize(
    "drop", [F.dropout, lambda y: F.scaled_dot_product_attention(*[y[:, None]] * 3, dropout_p=0.5)]
)
def test_local_mean_over_two_dropout_passes_fails(drop):
    def verify_with(mean):
        def loss(model, x):
            return functional.mean(model(x) ** 2) + mean((drop(model(x)) - drop(model(x))) ** 2)

        return verify(nn.Linear(3, 2), X, loss=loss)

    assert verify_with(torch.mean).verdict == "FAILED"
    assert_passes(verify_with(functional.mean))


@pytest.mark.parametrize(("margin", "coefficient"), [(-99, 1), (99, 0)])
def test_local_mean_that_adds_zero_on_this_batch_is_inconclusive(margin, coefficient):
    def verify_with(mean):
        def loss(model, x):
            return functional.mean(model(x) ** 2) + coefficient * mean((model(x) + margin).relu())

        return verify(nn.Linear(3, 2), X, loss=loss)

    assert_inconclusive(verify_with(torch.mean), "adds zero to the loss")
    assert_passes(verify_with(functional.mean))


@pytest.mark.parametrize(
    "compute_term",
    [
        lambda y, mean: (mean(y, 0) - 50).relu().mean(),
        lambda y, mean: mean((y - 50).relu(), 0).sum(),
        lambda y, mean: 0 * mean(y, 0).square().sum(),
    ],
    ids=["hinge of a mean", "mean of a hinge", "zero coefficient"],
)
def test_local_mean_over_the_sample_dimension_that_adds_zero_is_inconclusive(compute_term):
    def verify_with(mean):
        def loss(model, x):
            per_sample_zeros = (model(x) - 50).relu().sum(1)
            return functional.mean(model(x).T ** 2 + per_sample_zeros) + compute_term(
                model(x), mean
            )

        return verify(nn.Linear(3, 2), X, loss=loss)

    assert_inconclusive(verify_with(torch.mean), "adds zero to the loss")
    assert_passes(verify_with(functional.mean))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deeplabv3", r"`cross_entropy` at vision_jobs\.py"),
        ("ssdlite", r"ssd\.py:\d+ divides by its own rank's count of boxes.*`num_foreground`"),
        ("retinanet", r"retinanet\.py:\d+ divides by its own rank's number of samples"),
    ],
)
def test_vision_job_fails_before_its_recipe_and_passes_after(name, cause):
    job = JOBS[name]
    batch, splits = job.create_batch(), [(4, 2)]
    result = verify(convert(job.build_model()), batch, loss=job.compute_local_loss, splits=splits)
    assert re.search(cause, result.reason), result
    assert result.cured_by.startswith("`syncnorm.functional."), result
    model = convert(job.build_recipe_model())
    assert_passes(verify(model, batch, loss=job.compute_global_loss, splits=splits))


def test_number_for_each_sample_is_no_loss():
    result = verify(create_classifier(), X, forward=lambda m, x: list(m(x).sum(1)))
    assert (result.verdict, result.compared_loss) == ("PASSED", False)


def test_step_that_calls_backward_itself_is_averaged_too():
    def run(reduce):
        def step(model, x):
            reduce(y := model(x) ** 2).backward()
            return y.detach()

        return verify(create_classifier(), X, forward=step)

    assert run(torch.sum).verdict == "FAILED"
    assert_passes(run(functional.sum))


def test_code_that_runs_once_in_float32_does_not_loosen_the_tolerance():
    pending = [torch.ones(2, requires_grad=True)]

    def forward(model, x):
        while pending:
            pending.pop().exp()
        return model(x) + 1e-7 * x.sum()

    assert verify(nn.Linear(3, 2), X, forward=forward).verdict == "FAILED"


def test_several_faults_get_one_cure_which_works():
    model = wrap_between_norms(nn.Sequential(CallsTheFunction(4), LocalMeanSubtraction(4)))
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))

    def loss(model, batch):
        return criterion(model(batch[0]), batch[1])

    result = verify(model, (X, LABELS), loss=loss)
    assert result.cured_by.startswith(
        "`syncnorm.convert(model, also=[CallsTheFunction], whole_batch=[LocalMeanSubtraction])` "
        "and `syncnorm.functional.cross_entropy` in place of"
    )
    assert type(model[1]) is nn.BatchNorm1d
    assert criterion.weight.dtype == torch.float32
    convert(model, also=[CallsTheFunction], whole_batch=[LocalMeanSubtraction])
    assert verify(model, (X, LABELS), loss=loss).module == "<criterion>"
    criterion = syncnorm.whole_batch(criterion)
    assert_passes(verify(model, (X, LABELS), loss=loss))


def dice(logits, targets):
    scores = logits.sigmoid()
    return 1 - 2 * (scores * targets).sum() / (scores.sum() + targets.sum())


def contrastive(features):
    return F.cross_entropy(features @ features.T, torch.arange(len(features)))


def test_dice_and_a_contrastive_loss_fail_on_equal_halves_too():
    model, batch, splits = create_classifier(), (X, F.one_hot(LABELS).float()), [(4, 4)]
    summed = verify(model, batch, loss=lambda m, b: dice(m(b[0]), b[1]), splits=splits)
    assert "`syncnorm.functional.sum`" in summed.cure
    assert summed.cured_by.startswith("`syncnorm.functional.sum` in place of `sum`")
    paired = verify(model, X, loss=lambda m, x: contrastive(m(x)), splits=splits)
    assert paired.cured_by == "`contrastive = syncnorm.whole_batch(contrastive)`"
    assert "`syncnorm.functional.gather`" in paired.cure
    assert_passes(verify(model, X, loss=lambda m, x: contrastive(functional.gather(m(x)))))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(3, 3)

    def forward(self, x):
        scores = self.gate(x).softmax(1, dtype=torch.float32)
        choices = scores.argmax(1)
        load = F.one_hot(choices, 3).float().mean(0)
        return scores.to(x.dtype), choices, (load * scores.mean(0)).sum()


class Experts(nn.Module):
    """Like those of transformers, it casts to float32 and shares an activation among experts."""

    def __init__(self):
        super().__init__()
        self.router, self.activation = Router(), nn.SiLU()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        scores, choices, balance = self.router(x)
        y = torch.zeros_like(x)
        for index in choices.unique().tolist():
            own = choices == index
            y[own] = self.activation(self.experts[index](x[own])) * scores[own, index, None]
        return y, y.float().square().mean() + 1e-3 * balance


@pytest.mark.parametrize("seed", range(6))
def test_small_balancing_loss_among_the_outputs_is_found_for_every_seed(seed):
    torch.manual_seed(seed)
    result = verify(Experts(), 3 * torch.randn(16, 3), splits=[(8, 8)])
    assert (result.verdict, result.module) == ("FAILED", "router")
    assert result.cured_by == "`syncnorm.convert(model, whole_batch=[Router])`"


def test_callers_seed_changes_nothing():
    model, results = create_classifier(Lambda(lambda x: x * torch.rand_like(x) + x.amax(0))), []
    for seed in range(2):
        torch.manual_seed(seed)
        results.append(verify(model, X).to_dict())
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_language_models_of_transformers_fail_on_equal_halves(kind):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    balanced = {"output_router_logits": True, "experts_implementation": "eager"}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, **heads, **balanced if kind == "Mixtral" else {}
    )
    model = getattr(transformers, f"{kind}ForCausalLM")(config)
    tokens = torch.randint(20, (4, 6))
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    assert bool(verify(model, batch, splits=[(2, 2)])) == (kind == "Llama")
    batch["labels"][0, :4] = -100
    result = verify(model, batch, splits=[(2, 2)])
    assert result.verdict == "FAILED"
    assert (
        "functional.cross_entropy" if kind == "Llama" else "MixtralForCausalLM"
    ) in result.cured_by


@pytest.mark.slow
@pytest.mark.torchscript
def test_batch_dice_of_monai():
    from monai.losses import DiceLoss

    model, batch = nn.Conv1d(3, 2, 1), (torch.randn(4, 3, 5), torch.rand(4, 2, 5).round())
    for over_batch in (False, True):
        criterion = DiceLoss(sigmoid=True, batch=over_batch)
        result = verify(model, batch, loss=lambda m, b: criterion(m(b[0]), b[1]), splits=[(2, 2)])  # noqa: B023
        assert result.module == ("<criterion>" if over_batch else None)
    assert result.cured_by == "`criterion = syncnorm.whole_batch(criterion)`"


class Codebook(nn.Module):
    """It keeps its moving average in a parameter, and also returns how often each code is used."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(5, 4), requires_grad=False)

    def forward(self, x):
        chosen = F.one_hot(torch.cdist(x, self.codes).argmin(1), 5).to(x.dtype)
        y = x + (chosen @ self.codes - x).detach()
        self.codes.data.lerp_(chosen.T @ x.detach() + torch.randn(5, 4), 0.1)
        return y, chosen.sum(0)


def test_cure_for_state_fits_what_the_module_computes():
    model = nn.Sequential(nn.Linear(3, 4), Codebook(), Lambda(lambda results: results[0]))
    result = verify(model, X, forward=lambda m, x: m[:2](x)[0])
    assert (result.module, "`1.codes`" in result.problem) == ("1", True)
    assert "`syncnorm.functional.sum`" in result.cure
    assert result.cured_by == "`syncnorm.convert(model, whole_batch={Codebook: {'keep': [1]}})`"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantization_observer_needs_a_range():
    from torch.ao.quantization import MinMaxObserver

    result = verify(nn.Sequential(nn.Linear(3, 4), MinMaxObserver()), X)
    assert "`syncnorm.functional.amax` and `syncnorm.functional.amin`" in result.cure
    assert result.cured_by == "`syncnorm.convert(model, whole_batch=[MinMaxObserver])`"


class Chunked(nn.Module):
    """The ghost batch norm of TabNet."""

    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(4)

    def forward(self, x):
        return torch.cat([self.bn(chunk) for chunk in x.chunk(-(-len(x) // 4))])


@pytest.mark.parametrize("splits", [None, [(4, 4)]])
@pytest.mark.parametrize("converted", [False, True])
def test_norm_that_is_called_on_chunks_needs_a_ghost_batch(converted, splits):
    model = nn.Sequential(nn.Linear(3, 4), Chunked())
    result = verify(convert(model) if converted else model, X, splits=splits)
    assert result.module in ("1", "1.bn")
    assert "ghost_batch=" in result.cure
    assert result.cured_by == "`syncnorm.convert(model, whole_batch=[Chunked])`"


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2d(4)])
def test_split_dim_divides_each_sample(norm):
    def model(kernel, synchronized):
        built = nn.Sequential(nn.Conv2d(3, 4, kernel, padding="same"), norm())
        if synchronized:
            is_group = isinstance(built[1], nn.GroupNorm)
            built[1] = syncnorm.SyncGroupNorm(2, 4) if is_group else syncnorm.SyncInstanceNorm(4)
        return built

    x = torch.randn(2, 3, 6, 5)
    assert_inconclusive(verify(model(1, True), x), "split_dim=2")
    assert_passes(verify(model(1, True), x, split_dim=2))
    assert_passes(verify(model(1, True), x, split_dim=-1, splits=[(1, 4)]))
    assert "sample_group=" in verify(model(1, False), x, split_dim=2).cure
    without_borders = verify(model(3, True), x, split_dim=2)
    assert (without_borders.module, "borders" in without_borders.cure) == ("0", True)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


OUTPUTS = {
    "object": lambda y: SimpleNamespace(inner=Slotted(y), size=len(y)),
    "sparse": lambda y: y.detach().to_sparse(),
    "array": lambda y: y.detach().numpy(),
    "listed": lambda y: {"each": [{"y": each} for each in y], "total": y.detach().sum()},
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_kind_of_output_is_compared(kind):
    model, wrap = nn.Linear(3, 2), OUTPUTS[kind]
    assert_passes(verify(model, X, forward=lambda m, x: (x, wrap(m(x)))))
    assert verify(model, X, forward=lambda m, x: (x, wrap(m(x).softmax(0)))).verdict == "FAILED"


def test_arrays_strings_lists_and_sparse_tensors_are_split():
    def forward(model, batch):
        sparse, scales, names, size = batch
        lengths = torch.tensor([len(name) for name in names])
        return model(sparse.to_dense()) * (torch.from_numpy(scales) + lengths)[:, None] * size[1]

    names = ["a" * length for length in range(8)]
    batch = X.to_sparse(), np.arange(8, dtype=np.float32), names, (2, 3)
    assert_passes(verify(create_classifier(), batch, forward=forward))
    assert verify(wrap_between_norms(nn.Identity()), batch, forward=forward).module == "1"

    def detect(model, batch):
        images, targets = batch
        scores = model(torch.stack([image.mean(1) for image in images]))
        return [y * each["boxes"] for y, each in zip(scores, targets, strict=True)]

    images = [torch.randn(3, 2 + index) for index in range(5)]
    targets = [{"boxes": torch.randn(index, 2)} for index in range(5)]
    assert_passes(result := verify(create_classifier(), (images, targets), forward=detect))
    assert result.splits == [(3, 2), (4, 1)]


class StoresPenalty(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = y.mean(0).square().sum()
        return y


def test_what_cannot_be_judged_is_neither_passed_nor_failed():
    model = nn.Linear(3, 2)

    def verify_returning(extra):
        return verify(model, X, forward=lambda m, x: (m(x), extra(m(x))))

    assert_inconclusive(verify_returning(lambda y: y.detach().median()), "no batch dimension")
    assert_inconclusive(verify_returning(lambda y: iter(y)), "cannot look into `output[1]`")
    ignoring = verify(model, X, loss=lambda m, _: m(X.double()).square().mean())
    assert_inconclusive(ignoring, "does not read its batch")
    no_gradient = verify(model, X, loss=lambda m, x: functional.sum(m(x) * 0))
    assert_inconclusive(no_gradient, "no parameter a gradient")
    offset = verify(model, X, loss=lambda m, x: functional.mean(m(x)) + x.median())
    assert_inconclusive(offset, "although its gradient does not")
    narrow = nn.Linear(3, 2).bfloat16(), X.bfloat16()
    assert_inconclusive(
        verify(*narrow, loss=lambda m, x: functional.mean(m(x)), float64=False), "Rounding"
    )
    boxed = verify(model, (LABELS, Slotted(X)), forward=lambda m, b: m(b[1].value.double()))
    assert_inconclusive(boxed, "cannot split the Slotted")

    remembers = nn.Sequential(StoresPenalty(3, 2))
    assert_inconclusive(verify(remembers, X), "`0.penalty`")
    used = verify(remembers, X, loss=lambda m, x: functional.mean(m(x)) + m[0].penalty)
    assert used.cured_by == "`syncnorm.convert(model, whole_batch=[StoresPenalty])`"


def test_what_the_loss_refers_to_is_left_unchanged():
    teacher, scale = nn.BatchNorm1d(3), nn.Parameter(torch.tensor(2.0))
    hidden, model = SimpleNamespace(teacher=teacher, scale=scale), nn.Linear(3, 3)

    result = verify(model, X, loss=lambda m, x: functional.mean(m(x) * teacher(x)) * scale)
    assert (result.module, result.cured_by) == ("<teacher>", "`syncnorm.convert(teacher)`")
    assert "<scale>" in [each.name for each in result.comparisons]
    indirect = verify(model, X, loss=lambda m, x: functional.mean(m(x) * hidden.teacher(x)))
    assert_inconclusive(indirect, "of a BatchNorm1d")
    indirect = verify(model, X, loss=lambda m, x: functional.mean(m(x)) * hidden.scale)
    assert_inconclusive(indirect, "a parameter outside the model")
    assert (scale.grad, teacher.weight.grad, teacher.num_batches_tracked) == (None, None, 0)
    assert not teacher.running_mean.any()


class CustomStep(nn.Linear):
    """A linear layer that holds `attributes`, and returns `step(self, y, *others)`."""

    def __init__(self, step, **attributes):
        super().__init__(3, 2)
        vars(self).update(step=step, **attributes)

    def forward(self, x, *others):
        return self.step(self, super().forward(x), *others)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_loss_that_one_rank_returns_is_still_averaged_over_all(shape):
    def step(_, y, rare):
        return {"y": y, "rare": y[rare].square().mean().view(shape) if rare.any() else None}

    result = verify(CustomStep(step), (X, torch.arange(8) < 2))
    assert result.verdict == "FAILED"
    assert "off by 50%" in result.problem


@pytest.mark.parametrize("hide", [lambda y: y[:0], lambda y: (y - 99).relu()])
def test_outputs_that_could_show_no_difference_do_not_pass(hide):
    assert_inconclusive(verify(CustomStep(lambda _, y: hide(y - y.mean(0))), X), "empty, zero")


STATES = {
    "held['mean']": (dict, lambda held, mean: held.update(mean=mean)),
    "held.mean": (SimpleNamespace, lambda held, mean: setattr(held, "mean", mean.numpy())),
    "held": (list, lambda held, mean: held.append(mean.item())),
}


@pytest.mark.parametrize("name", STATES)
def test_state_in_a_container_or_a_helper_object_is_seen(name):
    create, store = STATES[name]

    def run(mean):
        def step(module, y):
            store(module.held, mean(y.detach()))
            return y

        return verify(CustomStep(step, held=create()), X)

    assert_inconclusive(run(torch.mean), f"`{name}` depends on the split")
    assert_passes(run(functional.mean))


def test_running_count_is_state_but_a_size_or_a_kept_output_may_not_be():
    def count(module, y):
        module.seen += len(y)
        return y

    assert_inconclusive(verify(CustomStep(count, seen=100), X), "`seen`")
    for kept in (len, torch.Tensor.detach):
        result = verify(CustomStep(lambda m, y, kept=kept: setattr(m, "last", kept(y)) or y), X)
        assert_passes(result)
        assert "only its own samples in `last`" in result.notes[0]


def test_stored_world_size_keeps_a_loss_from_passing():
    model = CustomStep(lambda m, y: functional.mean(y**2) * m.world_size, world_size=1)
    assert_inconclusive(verify(model, X), "`world_size` was stored")
    world_size = 1
    scaled = verify(
        create_classifier(), X, loss=lambda m, x: functional.mean(m(x) ** 2) * world_size
    )
    assert_inconclusive(scaled, "`world_size` was stored")
    assert_passes(verify(CustomStep(lambda _, y: y, world_size=1), X))


def test_pass_says_what_it_did_not_compare():
    def note(step, batch=X):
        assert_passes(result := verify(CustomStep(step), batch))
        return "".join(result.notes)

    assert "`output[1]` is a number" in note(lambda m, y: (y, m.bias[0].exp()))
    assert "backward pass was not compared" in note(lambda _, y: y.detach())
    assert "shapes [(12,)]" in note(lambda _, y, z: y * z.mean(), (X, torch.rand(12)))


def test_state_that_only_one_rank_sets_is_seen():
    def step(module, y, rare):
        module.prototype = y[rare].detach().mean(0) if rare.any() else None
        return y

    assert_inconclusive(verify(CustomStep(step), (X, torch.arange(8) < 2)), "`prototype`")


WORLD_SIZE = 1


def test_world_size_in_an_object_or_a_comprehension_keeps_a_loss_from_passing():
    model, args = nn.Linear(3, 2), SimpleNamespace(world_size=1, scale=2)
    in_object = verify(model, X, loss=lambda m, x: functional.mean(m(x) ** 2) * args.world_size)
    assert_inconclusive(in_object, "`args.world_size` was stored")
    nested = verify(
        model, X, loss=lambda m, x: sum(functional.mean(y) * WORLD_SIZE for y in m(x).T)
    )
    assert_inconclusive(nested, "`WORLD_SIZE` was stored")
    assert_passes(verify(model, X, loss=lambda m, x: functional.mean(m(x) ** 2) * args.scale))


def scale_by_world_size(loss):
    return loss * WORLD_SIZE


class Trainer:
    def __init__(self):
        self.args = SimpleNamespace(world_size=1)

    def unscaled(self, model, x, world_size=1):
        return functional.mean(model(x) ** 2) * world_size

    def __call__(self, model, x):
        return self.unscaled(model, x) * self.args.world_size

    def step(self, model, x):
        return self(model, x) * self.args.world_size


class ScaledInside(nn.Linear):
    args = None

    def forward(self, x):
        return functional.mean(super().forward(x) ** 2) * self.args.world_size


def test_step_that_refers_to_mpi_is_not_run():
    communicator = type("Intracomm", (), {"__module__": "mpi4py.MPI"})()
    result = verify(nn.Linear(3, 2), X, forward=lambda m, x: communicator.allreduce(m(x)))
    assert_inconclusive(result, "`communicator`, which would reach the real ranks")


def test_world_size_is_found_in_helpers_methods_and_modules():
    model, trainer, inside = nn.Linear(3, 2), Trainer(), ScaledInside(3, 2)
    for loss, name in [
        (lambda m, x: scale_by_world_size(functional.mean(m(x) ** 2)), "WORLD_SIZE"),
        (trainer.step, "self.args.world_size"),
        (trainer, "self.args.world_size"),
        (functools.partial(trainer.unscaled, world_size=1), "world_size"),
    ]:
        assert_inconclusive(verify(model, X, loss=loss), f"`{name}` was stored")
    assert_passes(verify(model, X, loss=trainer.unscaled))
    inside.args = trainer.args
    assert_inconclusive(verify(inside, X), "`args.world_size` was stored")


def test_output_or_an_attribute_that_only_a_rank_has_is_seen():
    def returns(_, y, rare):
        return {"y": y} if rare.any() else {"y": y, "fallback": y.square().mean()}

    def keeps(module, y, rare):
        module.fallback = None if rare.any() else y.detach().mean()
        return y

    for step in (returns, keeps):
        result = verify(CustomStep(step), (X, torch.arange(8) < 2))
        assert_inconclusive(result, "exists on a rank but not for the whole batch")
        assert "fallback" in result.reason


def test_parameter_that_the_step_also_names_is_averaged_once():
    model = nn.Linear(3, 2)
    weight = model.weight

    def step(model, x):
        functional.sum(y := model(x) ** 2 * weight.sum()).backward()
        return y.detach()

    assert_passes(verify(model, X, forward=step))
