"""Whatever happens to the data, a kept split keeps its promises."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vision_cli.data import manifest
from vision_cli.data.catalog import Catalog
from vision_cli.data.groups import Grouping
from vision_cli.data.index import FACTS
from vision_cli.data.keeping import Earlier
from vision_cli.data.split import TEST, TRAIN
from vision_cli.data.splitting import split_catalog
from vision_cli.data.ties import Ties
from vision_cli.spec import TrainSpec


class Collection:
    """Made-up images, each with a label and a group, and the pairs of them that are copies."""

    def __init__(self, seed):
        self.random, self.images, self.removed, self.copies, self.runs = np.random.default_rng(seed), {}, {}, [], []
        self.add(60)

    def some(self, most):
        return self.random.permutation(list(self.images))[: self.random.integers(1, most + 1)].tolist()

    def group(self):
        return int(self.random.integers(40)) if self.random.random() < 0.4 else -1

    def add(self, count=12):
        for digest in self.random.integers(2**62, size=count).tolist():
            if self.images and self.random.random() < 0.2:
                self.copies += [(digest, other) for other in self.some(2)]
            self.images[digest] = int(self.random.integers(3 + len(self.runs) // 3)), self.group()

    def remove(self):
        self.removed |= {digest: self.images.pop(digest) for digest in self.some(len(self.images) // 5)}

    def restore(self):
        self.images, self.removed = self.images | self.removed, {}

    def rename(self):
        self.images |= {digest: (self.images[digest][0], self.group()) for digest in self.some(4)}

    def relabel(self):
        self.images |= {digest: (int(self.random.integers(3)), self.images[digest][1]) for digest in self.some(9)}

    def split(self):
        """The side of each image that is used, through a stored sample list."""
        order = self.random.permutation(len(self.images))
        digests, (labels, groups) = (
            np.array(list(self.images), np.uint64)[order],
            np.array(list(self.images.values()))[order].T,
        )
        facts, ids = np.zeros(len(order), FACTS), np.array([f"{row:04}" for row in range(len(order))], object)
        facts["digest"] = digests
        catalog = Catalog(
            None, {}, ids, ids, list("abcdefgh"), labels, np.full(len(ids), -1), groups, facts, [], [], [], []
        )
        pictures, picture_of = np.unique(digests, return_inverse=True)
        pairs = np.array([pair for pair in self.copies if set(pair) <= self.images.keys()], np.uint64).reshape(-1, 2)
        ties = Ties(
            pictures, picture_of, np.searchsorted(pictures, pairs.T), np.ones(len(pairs), bool), Grouping(groups)
        )
        self.dataset = split_catalog(catalog, ties, TrainSpec(), history=lambda: self.runs[::-1])
        self.runs.append(Earlier(len(self.runs), manifest.sides_of(manifest.dumps(self.dataset)), None, "auto", None))
        return dict(zip(self.dataset.catalog.digests.tolist(), self.dataset.splits.tolist(), strict=True))


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.lists(st.sampled_from(["add", "remove", "restore", "rename", "relabel"]), max_size=8))
def test_no_group_straddles_and_no_image_changes_sides_while_a_split_is_kept(seed, changes):
    collection, first_side = Collection(seed), {}
    for change in ["restore", *changes]:
        getattr(collection, change)()
        sides = collection.split()
        for group in range(40):
            assert len({side for digest, side in sides.items() if collection.images[digest][1] == group}) <= 1
        assert all(sides[a] == sides[b] for a, b in collection.copies if a in sides and b in sides)
        assert len(sides) + len(collection.dataset.skipped) == len(collection.images)
        if collection.dataset.origin.split_from != len(collection.runs) - 2:
            assert change in ("rename", "restore")  # Only these tie old images to other old ones.
            first_side = {}
        assert all(first_side.setdefault(digest, side) == side for digest, side in sides.items())


def test_only_the_new_image_that_ties_two_sides_is_left_out():
    collection = Collection(0)
    collection.images, collection.copies = {digest: (digest % 2, digest // 4) for digest in range(80)}, []
    before = collection.split()
    trained, tested = (next(digest for digest in before if before[digest] == side) for side in (TRAIN, TEST))
    collection.images |= dict.fromkeys((100, 101), collection.images[trained])
    collection.copies = [(100, tested)]
    assert collection.split() == before | {101: TRAIN}
    assert [item.reason for item in collection.dataset.skipped] == ["it ties two sides of the split"]


def test_a_split_with_leaks_in_over_a_tenth_of_its_test_set_is_given_up():
    collection = Collection(0)
    collection.images, collection.copies = {digest: (digest % 2, -1) for digest in range(200)}, []
    before = collection.split()
    trained, tested = ([digest for digest in before if before[digest] == side] for side in (TRAIN, TEST))
    collection.copies = list(zip(trained, tested[:3], strict=False))
    assert collection.split() == {digest: side for digest, side in before.items() if digest not in trained[:3]}
    collection.runs, collection.copies = collection.runs[:1], list(zip(trained, tested[:4], strict=False))
    assert len(collection.split()) == 200
    assert "new split, because in that of run 0, 13% of" in " ".join(collection.dataset.catalog.notes)
