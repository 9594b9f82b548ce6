"""One rank of install_and_train.sh. It may use only what installing syncnorm brings."""

import copy
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import syncnorm


def train_model(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()


def main():
    package = Path(syncnorm.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), f"imported from {package}"
    assert (package / "py.typed").exists()
    warnings.simplefilter("error", syncnorm.SyncNormWarning)  # no fallback may hide a missing file

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    batches = torch.randn(5, 8, 3, 6, 6)
    whole = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
    split = syncnorm.convert(copy.deepcopy(whole))
    train_model(whole, batches)
    train_model(nn.parallel.DistributedDataParallel(split), batches.chunk(2, 1)[dist.get_rank()])
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), rtol=1e-10, atol=1e-10)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
