import torch

from syncnorm.backends import reference
from tests.backends.contract import BackendContract, layouts
from tests.support.oracle import create_random_tensor


class TestReference(BackendContract):
    name = "reference"
    serves_per_sample = serves_extreme_gradients = True

    @layouts
    def test_device_without_float64(self, layout, monkeypatch):
        monkeypatch.setattr(reference, "has_float64", lambda device: False)
        x = layout((create_random_tensor(4, 3, 500) + 1e4).float())
        assert reference.upcast(x).dtype == torch.float32
        self.check_passes(x, activation="silu")
