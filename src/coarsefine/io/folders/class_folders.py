"""One folder of files for each class: [SPLIT/]CLASS/FILE."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from os.path import dirname
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.folders import case_channels
from coarsefine.io.folders.case_folders import case_of_each, why_cases
from coarsefine.io.folders.mask_layouts import IMAGE_FOLDERS, is_folder_of_masks, masks_among
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.stacking import Stacking
from coarsefine.io.formats import dicom
from coarsefine.io.paths import (
    SPLIT_NAMES,
    all_files,
    entries,
    normalised,
    sample_files,
    split_folders,
    subfolders,
    warn_of_unread,
    words,
)
from coarsefine.io.unread import about_unread

NOT_CLASSES = {*IMAGE_FOLDERS, "jpegimages", "rgb"}


def find(
    root: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not root.is_dir():
        return None
    folders = split_folders(root)
    suffixes = formats.commonest(map(formats.suffix, all_files(root)))
    splits = {split: _classes(folder, suffixes) for split, folder in folders.items()}
    if not any(splits.values()):
        return None
    masks: set[Path] = set()
    for split, classes in splits.items():
        masks |= masks_among(
            [*chain(*classes.values())], folders[split], options.masks_beside, store
        )
        without = {name: [f for f in files if f not in masks] for name, files in classes.items()}
        splits[split] = {name: files for name, files in without.items() if files}
    listed = [file for classes in splits.values() for files in classes.values() for file in files]
    channels: dict[Path, list[Path]] = {}
    for classes in splits.values() if options.channel_names else ():
        for name, files in classes.items():
            channels |= (own := case_channels.channel_files(files, options.channel_names or ()))
            classes[name] = [*own]
    for split, classes in splits.items():
        if split != "test" or classes.keys() & splits.get("train", {}).keys():
            _refuse_unread_classes(folders[split], classes)
    known = splits.get("train") or next(iter(splits.values()))
    if "test" in splits and not splits["test"].keys() & known.keys():
        del splits["test"]  # Test images often come without labels.
    for split, classes in splits.items():
        if not classes:
            raise CoarsefineError(
                f"{folders[split]} has no class folders with images. Fill it or remove it."
            )
    names = sorted(known)
    if len({SPLIT_NAMES[w] for name in names for w in words(name) if w in SPLIT_NAMES}) > 1:
        raise CoarsefineError(
            f"The folders {', '.join(names[:5])} in {root} look like splits, not classes. "
            "Name the splits train and val, and give each one folder for each class."
        )
    if options.task is None and like is None:
        _check_classes(known, root, len(splits) > 1, store)
    for split, classes in splits.items():
        if unknown := sorted(set(classes) - set(names)):
            raise CoarsefineError(
                f"The class {unknown[0]!r} is in {folders[split]} but has no training images. "
                "Add some, or check the folder's spelling."
            )
    all_samples = [
        file for classes in splits.values() for files in classes.values() for file in files
    ]
    warn_of_unread(root, [*listed, *masks])
    form = Format.common_to(all_samples, options, like, store, channels)
    stacking = Stacking.common_to(form, options, like, store)
    parts = {}
    for split, classes in splits.items():
        files = [file for members in classes.values() for file in members]
        labels = np.repeat([names.index(n) for n in classes], [len(m) for m in classes.values()])
        part = stacking.part(files, labels, store, classes=True)
        has_several = all(len({dirname(file) for file in some}) > 1 for some in classes.values())  # noqa: PTH120
        cases = case_of_each([file.parent for file in files], skipped=1) if has_several else None
        parts[split] = replace(part, cases=cases)
    choices = {"masks_beside": bool(masks)}
    catalogue = Catalogue("class folders", parts, "classify", names, choices=choices)
    return stacking.described(case_channels.recorded(catalogue, options.channel_names))


def _check_classes(
    folders: dict[str, list[Path]], root: Path, do_recur: bool, store: Store
) -> None:
    """Refuse folders that are more likely something else than classes.

    Those that `do_recur` in another split are not one for each case.
    """
    shown = ", ".join(sorted(folders)[:3])
    if not do_recur and (why := why_cases(folders)):
        raise CoarsefineError(
            f"The folders {shown} in {root} look like one for each patient or case, since {why}. "
            "Give their labels in a table, or put them into a folder for each class. Add --task "
            "classify if they are classes."
        )
    has_masks = any(is_folder_of_masks(name, folders, store) for name in folders)
    if len(folders) > 1 and (has_masks or {name.lower() for name in folders} & NOT_CLASSES):
        raise CoarsefineError(
            f"The folders {shown} in {root} look like samples and what goes with them. Name those "
            "of samples and masks with --input-key and --target-key, or add --task classify if "
            "they are classes."
        )


def _refuse_unread_classes(folder: Path, classes: Collection[str]) -> None:
    """Refuse a class that would be lost, since none of its files is read as a sample."""
    for sub in filter(Path.is_dir, entries(folder)):
        if normalised(sub.name) in classes:
            continue
        files = [sub] if formats.is_series(sub) else all_files(sub)
        if any(formats.is_series(file) or dicom.is_file(file) for file in files):
            raise CoarsefineError(
                f"{sub} would be left out, since its DICOM files are not samples like those of "
                "the other classes: a folder with three slices of a series is one volume. To "
                "train on slices, list each file with its class in a CSV table, and give that as "
                "DATA. For volumes, give each series a folder within its class. If it is no class, "
                "move it away."
            )
    for sub in subfolders(folder):
        if normalised(sub.name) not in classes and (cause := about_unread(all_files(sub), 0.5)):
            raise CoarsefineError(f"{cause} If {sub} is no class, move it away.")


def has_classes(root: Path) -> bool:
    """Return whether the training split has two or more folders, and those are not of cases."""
    folders = split_folders(root)
    train = folders.get("train") or next(iter(folders.values()))
    found = _classes(train, formats.SUFFIXES)
    do_recur = any(
        _classes(f, formats.SUFFIXES).keys() & found for f in folders.values() if f != train
    )
    return len(found.keys() - SPLIT_NAMES.keys()) > 1 and (do_recur or not why_cases(found))


def _classes(folder: Path, suffixes: Collection[str]) -> dict[str, list[Path]]:
    """Return the files of each class folder that has any."""
    found = {normalised(sub.name): sample_files(sub, suffixes) for sub in subfolders(folder)}
    return {name: files for name, files in found.items() if files}
