import torch
import torchvision
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.support.oracle import create_random_tensor

IMAGES, LABELS = create_random_tensor(2, 6, 3, 40, 40), torch.arange(12).view(2, 6) % 5
SHARDS = [slice(0, 4), slice(4, 4), slice(4, 6)]


def train_resnet(prepare, shard, ranks):
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=5).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)  # built before conversion
    wrapped = prepare(model)
    for images, labels in zip(IMAGES, LABELS, strict=True):
        loss = F.cross_entropy(wrapped(images[shard]), labels[shard], reduction="sum")
        optimizer.zero_grad()
        (loss * ranks / len(labels)).backward()
        optimizer.step()
    return {name: t for name, t in model.state_dict().items() if t.numel() < 40000}


def test_three_uneven_ranks_train_as_one_process(ranks):
    def run_rank(rank):
        return train_resnet(lambda m: DistributedDataParallel(syncnorm.convert(m)), SHARDS[rank], 3)

    states = ranks.run(3, run_rank)
    torch.testing.assert_close(
        states[0], train_resnet(lambda m: m, slice(None), 1), rtol=1e-8, atol=1e-9
    )
    torch.testing.assert_close(states[2], states[0], rtol=0, atol=0)
