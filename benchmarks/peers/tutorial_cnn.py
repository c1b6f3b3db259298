"""The CIFAR-10 tutorial's settings in plain PyTorch: ROOT SEED."""

import multiprocessing
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

multiprocessing.set_start_method("fork")  # The quickest way to start a DataLoader's processes.
datasets.cifar.check_integrity = lambda *_: True  # The benchmark's batch files are rebuilt from the images.
torch.manual_seed(int(sys.argv[2]))
scaled = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])
train, test = (
    DataLoader(datasets.CIFAR10(sys.argv[1], part, scaled), 4, part, num_workers=2) for part in (True, False)
)
net = nn.Sequential(
    *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
    *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
)
optimizer = torch.optim.SGD(net.parameters(), 0.001, 0.9)
for _ in range(2):
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
with torch.no_grad():
    print(sum(int((net(images).argmax(1) == labels).sum()) for images, labels in test) / len(test.dataset))
