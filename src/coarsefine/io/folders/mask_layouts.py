"""Finds which files are samples and which are their masks, in each layout that has masks."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.regions import excerpts
from coarsefine.data.rows import spaced_rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.folders import case_channels, decathlon
from coarsefine.io.folders.case_folders import why_cases
from coarsefine.io.folders.paired_folders import (
    Pairs,
    by_distinct_part,
    by_stem,
    find_folder_pairs,
    pair_named,
    stems,
    subfolder_named,
)
from coarsefine.io.formats import ome_zarr
from coarsefine.io.formats.common import reading
from coarsefine.io.keys import key_of
from coarsefine.io.paths import (
    MASK_WORD,
    all_files,
    entries,
    is_named_as_mask,
    sample_files,
    spaced,
    split_folders,
    subfolders,
)

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imagestr", "volumes")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "labelstr", "segmentations")
MASK_WORD_START = re.compile("mask|seg|label|lbl|gt|ground|annotation")
IMAGE_WORD = re.compile(r"(?<![a-z])(image|img|raw|volume|sat)s?(?![a-z])")
WORN = re.compile(r"(?<![a-z])(with|without|no|wearing)(?![a-z])")
"""Such words name classes of faces, as in with_mask."""
LAST_WORD = re.compile(r"(.*[^.])[ _.-]([^\W\d_]\w*?)")
MOST_FOLDERS, LOOKED_AT_FILES, LOOKED_AT_CELLS = 6, 6, 2**20
FEW_VALUES, FLAT = 16, 0.75
"""A file looks like a mask if it has so few values, or this share of its cells equal the next."""


@dataclass(frozen=True)
class MaskFiles:
    """Each split's samples with their masks."""

    splits: dict[str, Pairs]
    channel_files: dict[Path, list[Path]] = field(default_factory=dict)
    """Where each channel has a file of its own: all files of a sample, under its first."""
    unused: Sequence[Path] = ()
    """Files that the layout is known to have beside those."""
    are_beside: bool = False
    channel_names: list[str] | None = None
    """Those of the `channel_files`, if they lie in a folder for each case."""


def find_masks(root: Path, options: ReadOptions, task: object, store: Store) -> MaskFiles | None:
    """Return the samples and masks in `root`, or None if it has another layout."""
    if not formats.is_folder(root):
        return _in_zarr_images(root, options.target_key) if root.is_dir() else None
    if task != "classify" and (found := _in_voc(root)):
        return found
    names: tuple[Sequence[str], Sequence[str]] = IMAGE_FOLDERS, MASK_FOLDERS
    if options.input_key and options.target_key:
        names = [options.input_key.lower()], [options.target_key.lower()]
    if task in (None, "segment") and not all(has_folder(root, some) for some in names):
        names = _names_of_paired_folders(root, task, store) or names
    if found := _in_two_folders(root, *names) or _in_zarr_images(root, options.target_key):
        return found
    return _beside_samples(root, options, task, store) if task in (None, "segment") else None


def has_folder(root: Path, names: Sequence[str]) -> bool:
    """Return whether `root` or one of its splits has a folder of one of these names."""
    return any(subfolder_named(folder, names) for folder in (root, *split_folders(root).values()))


def masks_among(files: Sequence[Path], root: Path, option: bool | None, store: Store) -> set[Path]:
    """Return those of `files` that are masks of the others, going by the option `masks_beside`."""
    if option is False:
        return set()
    # One search of all paths spares most data sets a closer look at each.
    has_word = MASK_WORD_START.search(
        "\n".join(map(str, files)).replace(f"{root}{os.sep}", "").lower()
    )
    by_word = [file for file in files if _is_named_as_mask(file, root)] if has_word else []
    named = by_word or _with_one_suffix(files)
    if not (named and (others := sorted(set(files) - set(named)))):
        return set()
    places = {(case_folder(file), _bare_name(file)) for file in others}
    are_paired = bool(by_word) and all((case_folder(f), _bare_name(f)) in places for f in named)
    if (
        option
        or are_paired
        or (_look_like_masks(named, store) and not _look_like_masks(others, store))
    ):
        return set(named)
    return set()


def is_folder_of_masks(name: str, folders: Mapping[str, Sequence[Path]], store: Store) -> bool:
    """Return whether one of `folders` is named as masks are, and alone in holding such."""
    if not (is_named_as_mask(name) and _look_like_masks(folders[name], store)):
        return False
    return not all(_look_like_masks(files, store) for files in folders.values())


def _with_one_suffix(files: Sequence[Path]) -> list[Path]:
    """Return the files that are named as another plus one common word, as x_anno is after x."""
    stems_of, by_suffix = [*map(formats.stem, files)], defaultdict(list)
    names = set(stems_of)
    matches = zip(files, map(LAST_WORD.fullmatch, stems_of), strict=True)
    longer = [(file, match) for file, match in matches if match and match[1] in names]
    known = {formats.with_suffix(file, "") for file in files} if longer else set()
    for file, match in longer:
        if file.with_name(match[1]) in known:
            by_suffix[match[2]].append(file)
    commonest = max(by_suffix.values(), key=len, default=[])
    return commonest if len(commonest) >= len(files) / 5 else []


def _in_two_folders(root: Path, first: Sequence[str], second: Sequence[str]) -> MaskFiles | None:
    splits: dict[str, Pairs] = {}
    channel_files: dict[Path, list[Path]] = {}
    for split, (images, masks) in find_folder_pairs(root, first, second).items():
        named, partners = by_stem(images), by_stem(masks)
        cases = {stem[:-5]: file for stem, file in named.items() if stem.endswith("_0000")}
        if cases.keys() & partners.keys() and (found := decathlon.channel_files([*named.values()])):
            channel_files |= found
            named = cases
        splits[split] = pair_named(named, partners, images, masks)
    tests = [sub for sub in subfolders(root) if sub.name.lower() in decathlon.UNLABELLED_FOLDERS]
    unused = [file for folder in tests for file in all_files(folder)]
    return MaskFiles(splits, channel_files, unused) if splits else None


def _in_voc(root: Path) -> MaskFiles | None:
    """PASCAL VOC has masks for only some of its photographs, and lists its splits in text files."""
    folders = [root]
    while len(inner := subfolders(folders[-1])) == 1 and len(folders) < 3:
        folders += inner  # It is shipped as VOCdevkit/VOC2012.
    images = subfolder_named(folders[-1], ["jpegimages"])
    masks = subfolder_named(folders[-1], ["segmentationclass"])
    if not (images and masks):
        return None
    named, partners = by_stem(images), by_stem(masks)
    labelled = {stem: file for stem, file in named.items() if stem in partners}
    pairs = dict(zip(labelled, pair_named(labelled, partners, images, masks), strict=True))
    lists = {s: folders[-1] / "ImageSets" / "Segmentation" / f"{s}.txt" for s in ("train", "val")}
    splits = {"train": [*pairs.values()]}
    if all(path.is_file() for path in lists.values()):
        for split, path in lists.items():
            with reading(path, "It must have the name of one mask on each line."):
                splits[split] = [pairs[stem] for stem in path.read_text("utf-8-sig").split()]
    return MaskFiles({s: some for s, some in splits.items() if some}, unused=all_files(root))


def _names_of_paired_folders(
    root: Path, task: object, store: Store
) -> tuple[list[str], list[str]] | None:
    """Return the names of two folders, of which one has a mask for each file of the other."""
    folders = subfolders(split_folders(root).get("train", root))
    if not 2 <= len(folders) <= MOST_FOLDERS:
        return None
    files = {folder: stems(folder) for folder in folders}
    paired = [
        (a, b) for a, b in permutations(folders, 2) if _have_the_same_names(files[a], files[b])
    ]
    names = {folder: spaced(folder.name) for folder in folders}
    has_word = {f: MASK_WORD.search(name) and not WORN.search(name) for f, name in names.items()}
    found = [
        (images, masks)
        for images, masks in paired
        if _look_like_masks([*files[masks]], store)
        and not _look_like_masks([*files[images]], store)
    ]
    if len(found) == 1 and (task == "segment" or has_word[found[0][1]]):
        return [found[0][0].name.lower()], [found[0][1].name.lower()]
    if not (doubtful := found or [(a, b) for a, b in paired if has_word[b] and not has_word[a]]):
        return None
    images, masks = doubtful[0]
    raise CoarsefineError(
        f"{images} and {masks} look like samples and their masks. Say so with --input-key "
        f"{images.name} --target-key {masks.name}, or add --task classify if they are classes."
    )


def _have_the_same_names(first: dict[Path, str], second: dict[Path, str]) -> bool:
    a, b = ({stem: file for file, stem in files.items()} for files in (first, second))
    if not (a and b):
        return False
    if a.keys().isdisjoint(b):
        a, b = by_distinct_part(a), by_distinct_part(b)
    return len(a.keys() & b.keys()) > min(len(a), len(b)) / 2


def _beside_samples(
    root: Path, options: ReadOptions, task: object, store: Store
) -> MaskFiles | None:
    """Masks lie in the folders of their samples, as x_mask.png or as case_7/seg.nii.gz."""
    splits: dict[str, dict[Path, list[Path]]] = {}
    for split, folder in split_folders(root).items():
        files = sample_files(folder)
        if masks := masks_among(files, folder, options.masks_beside, store):
            below = {sub.name: sample_files(sub) for sub in subfolders(folder)}
            below = {name: some for name, some in below.items() if some}
            if task is None and 1 < len(below) < len(masks) and not why_cases(below):
                raise CoarsefineError(
                    f"{folder} has folders such as {next(iter(below))}, and in them masks such as "
                    f"{min(masks)}. Add --task segment to learn the masks, or --task classify to "
                    "learn the folders' names."
                )
            splits[split] = _paired_by_name([f for f in files if f not in masks], sorted(masks))
    cases = {mask: files for some in splits.values() for mask, files in some.items()}
    names, channels = options.channel_names, dict[Path, list[Path]]()
    if names is None and any(len(files) > 1 for files in cases.values()):
        names = case_channels.common_names([*cases.values()])
        _refuse_masks_as_channels([*cases.values()], names, store)
    listed = [file for files in cases.values() for file in files]
    if names is not None:
        chosen = {mask: case_channels.chosen(files, names) for mask, files in cases.items()}
        cases, channels = chosen, {files[0]: files for files in chosen.values()}
    pairs = {s: sorted((cases[mask][0], mask) for mask in some) for s, some in splits.items()}
    return MaskFiles(pairs, channels, listed, True, names) if splits else None


def _refuse_masks_as_channels(cases: list[list[Path]], names: list[str], store: Store) -> None:
    """A second annotation among the inputs would give the answer away."""
    each = zip(*(case_channels.chosen(files, names) for files in cases), strict=True)
    for name, files in zip(names, each, strict=True):
        if _look_like_masks(files, store):
            raise CoarsefineError(
                f"{files[0]} looks like a further mask, and not like a channel of the sample. List "
                f"the channels, as in --channel-names {' '.join(n for n in names if n != name)}."
            )


def _paired_by_name(images: Sequence[Path], masks: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return each mask's sample. If a folder has one mask, it may have a file for each channel."""
    in_folder, by_name, pairs, taken = defaultdict(list), defaultdict(list), {}, set[Path]()
    for image in images:
        in_folder[case_folder(image)].append(image)
        by_name[case_folder(image), _bare_name(image)].append(image)
        if formats.is_series(image):  # Its mask may lie among its slices.
            in_folder[image].append(image)
    masks_in = Counter(map(case_folder, masks))
    for mask in masks:
        folder, name = case_folder(mask), _bare_name(mask)
        shorter = (by_name[folder, name[:length]] for length in range(len(name), 0, -1))
        found = next(filter(None, shorter), in_folder[folder])
        # A scan may lie there as DICOM too, beside what it was converted to.
        found = [file for file in found if formats.suffix(file) == formats.suffix(mask)] or found
        if not found or (len(found) > 1 and masks_in[folder] > 1) or not taken.isdisjoint(found):
            raise CoarsefineError(
                f"Cannot tell which sample the mask {mask} belongs to, or it has several masks. "
                "Give each sample one, named as in x.png and x_mask.png, or give each case a "
                "folder with one mask."
            )
        pairs[mask] = found
        taken.update(found)
    return pairs


def case_folder(file: Path) -> Path:
    """Return a file's folder, or the one above if that only tells images from masks."""
    is_sorted = file.parent.name.lower() in (*IMAGE_FOLDERS, *MASK_FOLDERS)
    return file.parent.parent if is_sorted else file.parent


def _bare_name(file: Path) -> tuple[str, ...]:
    """Return the words and numbers in a file's name, without those that say what it is."""
    name = spaced(formats.stem(file))
    return tuple(re.findall(r"\d+|[^\W\d_]+", IMAGE_WORD.sub("", MASK_WORD.sub("", name))))


def _is_named_as_mask(file: Path, root: Path) -> bool:
    is_in_masks = file.parent.name.lower() in MASK_FOLDERS and root in file.parents[2:]
    return is_in_masks or is_named_as_mask(file.name)


def _look_like_masks(files: Sequence[Path], store: Store) -> bool:
    """Return whether a few of the files consist of flat areas, and are not all blank."""
    some = [files[row] for row in spaced_rows(len(files), LOOKED_AT_FILES)]

    def find() -> bool:
        verdicts = (verdict for file in some for verdict in _flat_parts(file))
        return next(verdicts, False) and all(verdicts)

    return bool(store.remembered(key_of(some, "whether they are masks"), find))


def _flat_parts(file: Path) -> Iterator[bool]:
    """Yield for some parts of a file, but for blank ones, whether they consist of flat areas."""
    sample = formats.lazy_sample(file, "none") or formats.read(file, "none")
    for _, part in excerpts([sample], sample.ndim - 1, LOOKED_AT_CELLS):
        values, counts = np.unique(part, return_counts=True)
        part = np.atleast_1d(np.squeeze(part))
        # A scan has a blank surround too, so only the other cells can tell.
        is_inside = part[..., 1:] != values[counts.argmax()]
        if is_inside.any():
            is_flat = part[..., 1:] == part[..., :-1]
            yield len(values) <= FEW_VALUES or float(is_flat[is_inside].mean()) > FLAT


def _in_zarr_images(root: Path, name: str | None) -> MaskFiles | None:
    """OME-Zarr images have their label maps within them."""
    if formats.is_zarr_image(root):
        images = {"train": [root]}
    else:
        folders = split_folders(root)
        images = {s: [*filter(formats.is_zarr_image, entries(f))] for s, f in folders.items()}
    if not any(ome_zarr.label_maps(image) for some in images.values() for image in some):
        return None

    def label_map(image: Path) -> Path:
        every = ome_zarr.label_maps(image)
        if len(found := [one for one in every if name in (None, one.name)]) != 1:
            raise CoarsefineError(
                f"{image} has the label maps {[one.name for one in every]}. Give every image one, "
                "or choose among several with --target-key."
            )
        return found[0]

    pairs = {s: [(image, label_map(image)) for image in some] for s, some in images.items() if some}
    return MaskFiles(pairs)
