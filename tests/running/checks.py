"""What the tests of running moments share."""

from pathlib import Path

import numpy as np
import torch

STORED = Path(__file__).parent / "stored"


def assert_summarizes(moments, samples, tolerance=1e-12):
    """`moments` is a module, a batch's moments or `to_dict`'s result."""
    read = moments.get if isinstance(moments, dict) else lambda key: getattr(moments, key)
    values = torch.as_tensor(samples, dtype=torch.float64).numpy().astype(np.longdouble)
    assert type(read("count")) is int and read("count") == len(values)
    for key, expected in (("mean", values.mean(0)), ("var", values.var(0))):
        actual = torch.as_tensor(read(key), dtype=torch.float64).numpy()
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected.astype(float), rtol=tolerance, atol=tolerance)


def get_sequence_number(moments):
    return moments._sync_context.get_transport(torch.device("cpu")).sequence_number
