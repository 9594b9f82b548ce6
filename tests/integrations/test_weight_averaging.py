import pytest
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

import syncnorm
from tests.integrations.training import assert_states_equal, create_batches, train_model
from tests.support.nets import create_small_cnn

AVERAGERS = {
    "AveragedModel": AveragedModel,
    "AveragedModel with buffers": lambda model: AveragedModel(
        model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True
    ),
    "ModelEmaV2": lambda model: ModelEmaV2(model, 0.5),
    "ModelEmaV3": lambda model: ModelEmaV3(model, 0.5),
}
VARIANTS = pytest.mark.parametrize("variant", ["stock", "fused", "own forward"])


def assert_matches_single_process(ranks, variant, procedure):
    """`procedure(model, wrapped, data)` returns a module, which must be that of one process."""

    def run_rank(rank):
        group = torch.distributed.new_group()  # which copies must share, and cannot copy
        model = syncnorm.convert(
            create_small_cnn(variant == "own forward"), group, fuse=variant == "fused"
        )
        return procedure(model, DistributedDataParallel(model), create_batches(rank)).state_dict()

    single_process_model = create_small_cnn(variant == "own forward")
    assert_states_equal(
        ranks.run(2, run_rank),
        procedure(single_process_model, single_process_model, create_batches()).state_dict(),
    )


def train_with_averaging(name, model, wrapped, data):
    average = AVERAGERS[name](model)
    update = getattr(average, "update_parameters", None) or average.update
    train_model(wrapped, data, after_step=lambda: update(model))
    return average


@VARIANTS
@pytest.mark.parametrize("name", AVERAGERS)
def test_the_average_is_that_of_one_process(ranks, name, variant):
    assert_matches_single_process(
        ranks, variant, lambda *arguments: train_with_averaging(name, *arguments)
    )


@VARIANTS
def test_update_bn_pools_over_ranks(ranks, variant):
    def procedure(model, wrapped, data):
        average = train_with_averaging("AveragedModel", model, wrapped, data)
        update_bn(data, average)
        assert average.module[1].momentum == 0.1
        return average

    assert_matches_single_process(ranks, variant, procedure)


@VARIANTS
@pytest.mark.torchscript
def test_fvcore_finds_the_layers_and_measures_them(ranks, variant):
    def measure_statistics(model, data):
        from fvcore.nn import precise_bn

        assert precise_bn.get_bn_modules(model) == [model[1], model[4]]
        precise_bn.update_bn_stats(model, (images for images, _ in data), len(data))
        return dict(model.named_buffers())

    def run_rank(rank):
        model = syncnorm.convert(
            create_small_cnn(variant == "own forward"), fuse=variant == "fused"
        )
        return measure_statistics(model, create_batches(rank))

    expected = measure_statistics(create_small_cnn(variant == "own forward"), create_batches())
    states, values_on_a_rank = ranks.run(2, run_rank), create_batches(0)[0][0][:, 0].numel()
    for name in ("1.running_var", "4.running_var"):
        # fvcore undoes Bessel's correction with one rank's count instead of the whole batch's.
        first, second = (state.pop(name) for state in states)
        torch.testing.assert_close(first, expected.pop(name), rtol=1 / values_on_a_rank, atol=0)
        assert torch.equal(first, second)
    assert_states_equal(states, expected)
