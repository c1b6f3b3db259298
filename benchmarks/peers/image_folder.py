"""ImageFolder with a two-process DataLoader, and with `predict` a ResNet-18 after it: ROOT read|predict."""

import multiprocessing
import sys

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

multiprocessing.set_start_method("fork")  # The quickest way to start a DataLoader's processes.
steps = [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.25] * 3)]
loader = DataLoader(datasets.ImageFolder(sys.argv[1], transforms.Compose(steps)), 32, num_workers=2)
net = models.resnet18(num_classes=2).eval() if sys.argv[2] == "predict" else torch.nn.Flatten()
with torch.inference_mode():
    print(sum(len(net(images).argmax(1)) for images, _ in loader))
