"""resnet_small's net in Lightning, with AdamW and one cycle: DATASET ROOT EPOCHS RATE PRECISION SEED."""

import multiprocessing
import os
import sys

import lightning
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms

from vision_plugins.models.resnet_small import resnet_small

multiprocessing.set_start_method("fork")  # The quickest way to start a DataLoader's processes.
name, root, epochs, rate, precision, seed = sys.argv[1:]
layout = torch.channels_last if "bf16" in precision else torch.contiguous_format
size, channels = (32, 3) if name == "CIFAR10" else (28, 1)
datasets.cifar.check_integrity = lambda *_: True  # The benchmark's batch files are rebuilt from the images.


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = resnet_small(10, channels, size, activation="gelu" if name == "CIFAR10" else "relu").to(
            memory_format=layout
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images.contiguous(memory_format=layout))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    test_step = validation_step

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters(), float(rate), weight_decay=0.05, fused=True)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, float(rate), self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


def loader(train: bool, part: int | None, steps: list[object]) -> DataLoader:
    scaled = [transforms.ToTensor(), transforms.Normalize([0.45] * channels, [0.25] * channels)]
    data = getattr(datasets, name)(root, train, transforms.Compose(steps + scaled))
    if part is not None:
        data = random_split(data, [len(data) - 5000, 5000], torch.Generator().manual_seed(0))[part]
    # On a CPU, loader processes would only take cores from the net.
    workers = min(8, os.process_cpu_count() or 1) if torch.cuda.is_available() else 0
    return DataLoader(
        data, 128, part == 0, num_workers=workers, persistent_workers=bool(workers), pin_memory=bool(workers)
    )


lightning.seed_everything(int(seed))
moves = [transforms.RandomCrop(size, 1, padding_mode="edge"), *[transforms.RandomHorizontalFlip()] * (channels == 3)]
trainer = lightning.Trainer(
    max_epochs=int(epochs), precision=precision, devices=1, logger=False, enable_progress_bar=False
)
trainer.fit(model := Classifier(), loader(True, 0, moves), loader(True, 1, []))
print("val", float(trainer.callback_metrics["accuracy"]))
print(trainer.test(model, loader(False, None, []), verbose=False)[0]["accuracy"])
