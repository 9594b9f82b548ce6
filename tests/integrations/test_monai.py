import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.integrations.training import assert_states_equal, create_optimizer
from tests.support.oracle import create_random_tensor

pytestmark = pytest.mark.torchscript  # MONAI needs it at import


def create_discriminator(dimensions):
    from monai.networks.nets import PatchDiscriminator

    torch.manual_seed(0)
    return PatchDiscriminator(dimensions, channels=4, in_channels=1, num_layers_d=2).double()


def run_gan_steps(model, dimensions, share=slice(None)):
    """Real, fake and mixed images go through before one backward."""
    from monai.data import MetaTensor
    from monai.losses import PatchAdversarialLoss

    optimizer, adversarial = (
        create_optimizer(model),
        PatchAdversarialLoss(criterion="least_squares"),
    )
    for step in range(2):
        real, fake = create_random_tensor(2, 4, 1, *[16] * dimensions, seed=step)[:, share]
        real, fake = (MetaTensor(x, meta={"scanner": "A"}) for x in (real + 1, fake))
        mixed = ((real + fake) / 2).requires_grad_()
        scores = [model(x)[-1] for x in (real, fake, mixed)]
        assert all(type(s) is MetaTensor and s.meta["scanner"] == "A" for s in scores)
        (slope,) = torch.autograd.grad(scores[2].sum(), mixed, create_graph=True)
        loss = adversarial(scores[0], True, True) + adversarial(scores[1], False, True)
        optimizer.zero_grad()
        (loss + 0.1 * (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()
    return getattr(model, "module", model).state_dict()


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("fuse", [False, True])
def test_gan_steps_under_ddp_equal_one_process(ranks, dimensions, fuse):
    def run_rank(rank):
        model = DistributedDataParallel(
            syncnorm.convert(create_discriminator(dimensions), fuse=fuse)
        )
        return run_gan_steps(model, dimensions, slice(2 * rank, 2 * rank + 2))

    expected = run_gan_steps(create_discriminator(dimensions), dimensions)
    assert {int(v) for name, v in expected.items() if name.endswith("tracked")} == {6}
    assert_states_equal(ranks.run(2, run_rank), expected)


def test_a_model_converted_in_a_constructor_runs_before_and_after_a_group_starts(ranks):
    def run_rank(rank, start_group):
        model = syncnorm.convert(create_discriminator(2))
        run_gan_steps(model, 2)
        start_group()
        return run_gan_steps(DistributedDataParallel(model), 2, slice(2 * rank, 2 * rank + 2))

    plain = create_discriminator(2)
    run_gan_steps(plain, 2)
    assert_states_equal(ranks.run(2, run_rank, start_group=False), run_gan_steps(plain, 2))


def test_initialization_by_class_name_finds_converted_layers():
    from monai.networks.utils import normal_init

    plain, converted = create_discriminator(2), syncnorm.convert(create_discriminator(2))
    for model in (plain, converted):
        torch.manual_seed(1)  # other values than the constructor drew
        model.apply(normal_init)
    assert_states_equal([converted.state_dict()], plain.state_dict())
