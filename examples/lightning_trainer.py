"""Lightning on two CPU processes: python examples/lightning_trainer.py [processes]"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from syncnorm.integrations.lightning import SyncNorm


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1)
        )

    def training_step(self, x):
        return nn.functional.mse_loss(self.net(x), x.norm(dim=1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


if __name__ == "__main__":
    processes = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    torch.manual_seed(0)
    model = Regression()
    data = torch.randn(800, 4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=processes,
        strategy="ddp",
        plugins=[SyncNorm()],  # instead of sync_batchnorm=True
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model, DataLoader(data, batch_size=16 // processes))
    if trainer.is_global_zero:  # the same number on 1, 2 or 4 processes, up to rounding
        print(f"result {model.net.eval()(torch.ones(1, 4)).item():.6f}")
