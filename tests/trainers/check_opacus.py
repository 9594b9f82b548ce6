import pytest
import torch
from torch import nn

import syncnorm
from tests.support.nets import create_small_cnn


@pytest.mark.filterwarnings("ignore:Secure RNG")
@pytest.mark.parametrize("track_running_stats", [False, True])
def test_opacus_rejects_and_repairs_a_converted_model(track_running_stats):
    from opacus import PrivacyEngine
    from opacus.validators import ModuleValidator
    from opacus.validators.errors import UnsupportedModuleError

    def create_model():
        return create_small_cnn(dtype=torch.float32, track_running_stats=track_running_stats)

    model = syncnorm.convert(create_model(), fuse=True)
    loader = torch.utils.data.DataLoader(range(4))
    with pytest.raises(UnsupportedModuleError, match="BatchNorm cannot support"):
        PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters()),
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
    repaired = syncnorm.revert(ModuleValidator.fix(model))
    assert repr(repaired) == repr(ModuleValidator.fix(create_model()))
    assert isinstance(repaired[1], nn.GroupNorm) and ModuleValidator.is_valid(repaired)
