"""fastai's fine_tune on split folders, scored on test if there is one: ROOT EPOCHS SIZE RATE SEED."""

import multiprocessing
import sys
from pathlib import Path

from fastai.vision.all import ImageDataLoaders, Resize, accuracy, get_image_files, set_seed, vision_learner

multiprocessing.set_start_method("fork")  # The quickest way to start a DataLoader's processes.
root, epochs, size, rate, seed = Path(sys.argv[1]), *sys.argv[2:]
set_seed(int(seed))
loaders = ImageDataLoaders.from_folder(root, valid="val", item_tfms=Resize(int(size)), bs=32)
learner = vision_learner(loaders, "resnet18.a1_in1k", metrics=accuracy)
with learner.no_bar():
    learner.fine_tune(int(epochs), float(rate))
    score = learner.recorder.values[-1][-1]
    if (root / "test").exists():
        score = learner.validate(dl=loaders.test_dl(get_image_files(root / "test"), with_labels=True))[1]
print(score)
