"""Train a small CNN on scikit-learn's digits: on one process, and split over all ranks.

    torchrun --nproc-per-node 4 --standalone examples/digits.py

`train` is an ordinary DDP loop, and the line to copy is `syncnorm.convert(model)`. Every run sees
the same global batches, so whatever differs between them comes from how the batches are split.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from digits_report import Run, print_report
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm

BATCH, EPOCHS, TRAINING_IMAGES = 16, 8, 1440

# The images and labels to train on, and those to test on.
Data = tuple[tuple[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def build_model() -> nn.Module:
    torch.manual_seed(0)
    layers = []
    for in_channels, out_channels in ((1, 16), (16, 32), (32, 32)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    # Training amplifies rounding errors. In float64 they stay too small to blur the comparison.
    return nn.Sequential(*layers, *head).double()


def load_data(device: str = "cpu") -> Data:
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = (torch.tensor(digits.images)[order, None] / 16).to(device)
    labels = torch.tensor(digits.target)[order].to(device)
    training, test = slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None)
    return (images[training], labels[training]), (images[test], labels[test])


def get_batch_indices(
    labels: torch.Tensor, shards: str | None, epoch: int, rank: int, ranks: int
) -> torch.Tensor:
    """The indices of this rank's batches, or without `shards` of the unsplit ones.

    The data is sorted by class and cut into one shard a rank, so a rank sees only a few kinds of
    digit. An unsplit batch takes equally from each shard. "shuffled" splits it at random.
    """
    generator = torch.Generator().manual_seed(epoch)
    parts = labels.cpu().argsort(stable=True).chunk(ranks)
    shuffled = [part[torch.randperm(len(part), generator=generator)] for part in parts]
    unsplit = torch.cat([part.view(-1, BATCH // ranks) for part in shuffled], 1)
    if shards == "shuffled":
        unsplit = unsplit.gather(1, torch.rand(unsplit.shape, generator=generator).argsort(1))
    return unsplit.chunk(ranks, 1)[rank] if shards else unsplit


def train(method: str, shards: str | None, data: Data, epochs: int = EPOCHS) -> Run:
    (images, labels), (test_images, test_labels) = data
    model = build_model().to(images.device)
    if method == "syncnorm":
        model = syncnorm.convert(model)  # the one line
    wrapped = DistributedDataParallel(model) if shards else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    run = Run(method, shards)
    if method == "syncnorm" and dist.get_rank() == 0:  # or `with syncnorm.monitor(model) as ...`
        run.monitor = syncnorm.monitor(model).start()

    for epoch in range(epochs):
        model.train()
        batches = get_batch_indices(labels, shards, epoch, dist.get_rank(), dist.get_world_size())
        for batch in batches:
            start = time.perf_counter()
            loss = nn.functional.cross_entropy(wrapped(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.step_seconds.append(time.perf_counter() - start)
        schedule.step()

        if dist.get_rank() == 0:  # in eval mode nothing is exchanged, so one rank may go alone
            with torch.no_grad():
                correct = model.eval()(test_images).argmax(1) == test_labels
            run.accuracy.append(100 * correct.double().mean().item())
            run.weights.append(nn.utils.parameters_to_vector(model.parameters()).detach().cpu())
            progress = f"{run.title:38} epoch {epoch + 1}/{epochs}  {run.accuracy[-1]:5.1f} %"
            print(progress, end="\n" if epoch + 1 == epochs else "\r", flush=True)
    return run


def print_diagnostics(runs: list[Run]) -> None:
    """What to run on a model of your own. Neither tool needs the other ranks."""
    (images, _), _ = load_data()
    print("\n=== syncnorm.verify, before and after syncnorm.convert ===\n")
    print(syncnorm.verify(build_model(), images[:BATCH]), end="\n\n")
    print(syncnorm.verify(syncnorm.convert(build_model()), images[:BATCH]))
    monitors = {run.shards: run.monitor for run in runs if run.monitor}
    for shards, monitor in monitors.items():
        print(f"\n=== syncnorm.monitor, with {shards} shards ===\n\n{monitor}")
    monitors["class-sorted"].plot("monitor.png")
    print("\nThe monitor's picture of the class-sorted run is in monitor.png.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare split and unsplit training on digits.")
    parser.add_argument("--cuda", action="store_true", help="use a GPU for each rank, and NCCL")
    cuda = parser.parse_args().cuda
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if cuda else "gloo")
    data = load_data("cuda" if cuda else "cpu")
    if BATCH % dist.get_world_size():
        raise SystemExit(f"Use a number of ranks that divides the batch of {BATCH}.")
    runs = [train("one process", None, data)] if dist.get_rank() == 0 else []
    for shards in ("shuffled", "class-sorted"):
        runs += [train("per-rank batch norm", shards, data), train("syncnorm", shards, data)]
    if dist.get_rank() == 0:
        print_report(runs, dist.get_world_size(), "demo.png")
        print_diagnostics(runs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
