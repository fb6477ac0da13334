"""The command mirrors and shifts images only where that leaves their targets as they are."""

import numpy as np
import pytest
from helpers import class_folders, mask_folders, save

from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe

DOWN, ACROSS = np.mgrid[:32, :32]


def augment_of(path, **options):
    augment = assemble(
        path, ModelOptions(**options), Recipe(), ReadOptions()
    ).workload.recipe.augment
    return (bool(augment.flip), bool(augment.shift)) if augment else (False, False)


def shape(name, y, x):
    dy, dx = DOWN - y, ACROSS - x
    near = (abs(dy) < 6) & (abs(dx) < 6)
    return {
        "disc": dy**2 + dx**2 < 30,
        "bar": near & (abs(dy) < 2),
        "pole": near & (abs(dx) < 2),
        "a": near & (abs(dy) < dx),
        "b": near & (abs(dy) < -dx),
        "rising": near & (abs(dy + dx) < 2),
        "falling": near & (abs(dy - dx) < 2),
        "first": dy**2 + (ACROSS - 8) ** 2 < 20,
        "second": dy**2 + (ACROSS - 23) ** 2 < 20,
    }[name]


def picture(cells, rng):
    return (180 * cells + rng.integers(60, size=cells.shape)).astype(np.uint8)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("names", "flips"),
    [
        ("disc bar pole", True),
        ("disc a", True),
        ("a b", False),
        ("rising falling", False),
        ("first second", False),
        ("disc bar pole a b", False),
    ],
)
def test_classes(tmp_path, names, flips, seed):
    rng = np.random.default_rng(seed)
    for name in names.split():
        for n in range(40):
            save(tmp_path / name / f"{n}.png", picture(shape(name, *rng.integers(7, 25, 2)), rng))
    assert augment_of(tmp_path) == (flips, True)
    assert augment_of(tmp_path, flip=True, shift=0) == (True, False)


def test_a_class_that_names_a_side(tmp_path):
    rng = np.random.default_rng(0)
    for name in "turn_left", "other":
        for n in range(4):
            save(tmp_path / name / f"{n}.png", picture(DOWN < 0, rng))
    assert augment_of(tmp_path) == (False, True)


def test_vectors_may_be_positions(tmp_path):
    rng, lines = np.random.default_rng(0), ["file,x"]
    for n, x in enumerate(rng.uniform(7, 25, 12)):
        save(tmp_path / f"{n}.png", picture(shape("disc", 16, x), rng))
        lines.append(f"{n}.png,{x}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    assert augment_of(tmp_path) == (False, False)


def test_masks_and_small_sets_are_not_mirrored_unless_that_is_asked_for(tmp_path):
    for root in mask_folders(tmp_path / "masks"), class_folders(tmp_path / "few"):
        assert augment_of(root) == (False, True)
        assert augment_of(root, flip=True) == (True, True)
