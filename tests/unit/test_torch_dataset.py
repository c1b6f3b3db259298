import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vision_cli import samples_from_torch


class SeeksThenReads:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.position = index
        time.sleep(0.001)
        return np.full((4, 4, 3), self.position, np.uint8), index % 2


def test_a_dataset_that_is_not_thread_safe_gives_each_sample_its_own_image():
    samples = list(samples_from_torch(SeeksThenReads()))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda sample: sample.image()[0, 0, 0], samples)) == list(range(16))
