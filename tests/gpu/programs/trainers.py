"""Trainer finds a batch size that fits, and Lightning logs the device's statistics."""

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import DeviceStatsMonitor


class Greedy(torch.nn.Linear):
    def forward(self, data):
        if len(data) > 8:
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
        return {"loss": super().forward(data).square().mean()}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=12,
    auto_find_batch_size=True,
    max_steps=3,
    report_to=[],
    save_strategy="no",
)
trainer = transformers.Trainer(
    Greedy(4, 1), arguments, train_dataset=[{"data": torch.ones(4)}] * 64
)
assert trainer.train().global_step == 3
assert trainer._train_batch_size <= 8

logger = lightning.pytorch.loggers.CSVLogger(".")
lightning.Trainer(
    accelerator="gpu",
    devices=1,
    max_steps=2,
    log_every_n_steps=1,
    logger=logger,
    callbacks=[DeviceStatsMonitor()],
    enable_progress_bar=False,
    plugins=[lightning.fabric.plugins.environments.LightningEnvironment()],
).fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 4)))
with open(f"{logger.log_dir}/metrics.csv") as metrics:
    assert "allocated_bytes.all.current" in metrics.readline()
print()
print(torch.cuda.get_allocator_backend())
