import shutil

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from support.engine import dataset_of, plan_of
from support.images import colour_folder, put
from vision_cli.data.groups import Grouping
from vision_cli.data.split import FREE, TEST, TRAIN, VAL, deal_folds, stratify
from vision_cli.data.ties import Ties

SHARES = st.sampled_from([(0.7, 0.15, 0.15), (0.6, 0.2, 0.2), (0.8, 0.2, 0.0)])
SIZES = st.lists(st.integers(1, 120), min_size=2, max_size=6)
SEEDS = st.integers(0, 2**32)


def samples(sizes, seed, tangled):
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    digests = random.integers(2**63, size=len(labels), dtype=np.uint64)
    groups = np.full(len(labels), -1)
    if tangled:
        digests[random.integers(len(labels), size=3)] = digests[random.integers(len(labels), size=3)]
        groups = random.integers(-1, len(labels) // 3 + 1, size=len(labels))
    return digests, groups, labels


def units_of(digests, groups):
    pictures, picture_of = np.unique(digests, return_inverse=True)
    return Ties(pictures, picture_of, np.empty((2, 0), int), np.empty(0, bool), Grouping(groups)).units


def split(digests, groups, labels, shares):
    return stratify(units_of(digests, groups), labels, shares, np.full(len(labels), FREE))


@given(SIZES, SEEDS, SHARES)
def test_every_class_is_split_by_the_shares(sizes, seed, shares):
    digests, groups, labels = samples(sizes, seed, tangled=False)
    sides = split(digests, groups, labels, shares)
    for label, size in enumerate(sizes):
        counts = np.bincount(sides[labels == label], minlength=3)
        assert counts.sum() == size
        assert counts[TRAIN] >= 1
        assert counts[VAL] >= (size > 1)
        assert (np.abs(counts - size * np.array(shares))[[VAL, TEST]] <= 1).all()


@given(SIZES, SEEDS, SHARES)
def test_copies_and_groups_stay_on_one_side_whatever_the_listing_order(sizes, seed, shares):
    digests, groups, labels = samples(sizes, seed, tangled=True)
    sides = split(digests, groups, labels, shares)
    assert set(sides) <= {TRAIN, VAL, TEST} - ({TEST} if not shares[TEST] else set())
    assert set(labels[sides == TRAIN]) == set(labels)
    assert all(len(set(sides[digests == digest])) == 1 for digest in set(digests))
    assert all(len(set(sides[groups == group])) == 1 for group in set(groups) - {-1})
    order = np.random.default_rng(seed).permutation(len(labels))
    assert (split(digests[order], groups[order], labels[order], shares) == sides[order]).all()


@given(st.lists(st.integers(300, 600), min_size=2, max_size=4), SEEDS)
def test_small_groups_still_come_close_to_the_shares(sizes, seed):
    digests, groups, labels = samples(sizes, seed, tangled=True)
    sides = split(digests, groups, labels, (0.7, 0.15, 0.15))
    for label, size in enumerate(sizes):
        assert np.allclose(np.bincount(sides[labels == label]) / size, (0.7, 0.15, 0.15), atol=0.03)


@given(SIZES, SEEDS, st.integers(2, 5), st.booleans())
def test_folds_are_even_and_keep_groups_whole(sizes, seed, count, tangled):
    digests, groups, labels = samples(sizes, seed, tangled)
    units = units_of(digests, groups)
    folds = deal_folds(units, labels, count)
    assert set(folds) == set(range(min(count, len(set(units)))))
    assert all(len(set(folds[units == unit])) == 1 for unit in set(units))
    assert tangled or all(np.ptp(np.bincount(folds[labels == label], minlength=count)) <= 1 for label in set(labels))


def test_three_groups_fill_three_sides():
    labels, groups = np.arange(30) % 2, np.arange(30) // 10
    assert set(split(np.arange(30, dtype=np.uint64), groups, labels, (0.7, 0.15, 0.15))) == {TRAIN, VAL, TEST}


def test_the_split_depends_on_neither_seed_nor_size_nor_file_names(colours, tmp_path):
    expected = plan_of(colours).dataset.fingerprint()
    assert plan_of(colours, seed=5, img_size=12).dataset.fingerprint() == expected
    for path in shutil.copytree(colours, tmp_path / "copy").glob("*/*.png"):
        path.rename(path.with_stem(f"x{99 - int(path.stem)}"))
    assert plan_of(tmp_path / "copy").dataset.fingerprint() == expected


def test_a_missing_validation_set_is_carved_from_train_and_split_overrides_all(tmp_path):
    put(colour_folder(tmp_path / "train").parent, "test/red/a.png", "test/blue/b.png")
    dataset = dataset_of(tmp_path)
    assert np.bincount(dataset.splits).tolist() == [51, 9, 2]
    assert list(dataset.catalog.ids[dataset.rows(TEST)]) == ["test/blue/b.png", "test/red/a.png"]
    assert np.bincount(dataset_of(tmp_path, "60/20/20").splits).tolist() == [38, 12, 12]


def test_statistics_come_from_train_alone(tmp_path):
    put(tmp_path, *(f"train/{c}/red{n}.png" for c in "ab" for n in range(3)), *(f"val/a/blue{n}.png" for n in range(9)))
    assert np.allclose(plan_of(tmp_path).info.preprocessing.mean, np.array([200, 40, 40]) / 255, atol=0.02)
