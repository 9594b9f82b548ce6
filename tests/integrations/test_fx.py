import copy
import pickle

import pytest
import torch
import torchvision
from torchvision.models.feature_extraction import create_feature_extractor

import syncnorm
from tests.integrations.exportable import KINDS, create_images, create_model, create_plain_model
from tests.support.oracle import create_random_tensor


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("traced_in", ["train", "eval"])
def test_a_traced_model_synchronizes_in_train_mode(ranks, kind, traced_in):
    def run_rank(rank):
        traced = torch.fx.symbolic_trace(create_model(kind).train(traced_in == "train"))
        traced = copy.deepcopy(traced)
        in_training = traced.train()(create_images().chunk(2)[rank])
        return in_training.detach(), traced.eval()(create_images()).detach()

    (first, evaluated), (second, _) = ranks.run(2, run_rank)
    plain = create_plain_model()
    torch.testing.assert_close(torch.cat([first, second]), plain.train()(create_images()))
    torch.testing.assert_close(evaluated, plain.eval()(create_images()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_model_pickles_and_reverts(kind):
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(create_model(kind))))
    torch.testing.assert_close(traced(create_images()), create_plain_model()(create_images()))
    syncnorm.revert(traced)
    assert not any(isinstance(module, syncnorm.SyncBatchNorm) for module in traced.modules())
    torch.testing.assert_close(traced(create_images()), create_plain_model()(create_images()))


@pytest.mark.parametrize("order", ["convert first", "extract first"])
def test_torchvision_feature_extraction(ranks, order):
    x = create_random_tensor(4, 3, 32, 32)

    def create_extractor(before=lambda model: model, after=lambda model: model):
        torch.manual_seed(0)
        model = before(torchvision.models.resnet18().double())
        return after(create_feature_extractor(model, ["bn1", "layer2.0.downsample.1", "layer2"]))

    def run_rank(rank):
        model = create_extractor(
            **{"before" if order == "convert first" else "after": syncnorm.convert}
        )
        return {name: y.detach() for name, y in model(x.chunk(2)[rank]).items()}

    first, second = ranks.run(2, run_rank)
    for name, expected in create_extractor()(x).items():
        torch.testing.assert_close(torch.cat([first[name], second[name]]), expected)
