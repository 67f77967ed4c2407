import glob

import lightning as L
import progress
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, x):
        return (self.layer(x) - 3 * x).square().mean()

    def on_train_batch_end(self, *_):
        progress.stepped(self.global_step, self.layer.weight.detach())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def train():
    L.seed_everything(0)
    per_epoch, directory = min(progress.STEPS // 2, 200), progress.directory()
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=progress.STEPS,
        callbacks=[ModelCheckpoint(directory, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    last = max(glob.glob(f"{directory}/last*.ckpt"), default=None)
    trainer.fit(Line(), DataLoader(torch.ones(8 * per_epoch, 1), batch_size=4), ckpt_path=last)


if __name__ == "__main__":
    train()
