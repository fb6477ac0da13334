"""Which files of a restoration are inputs and which are clean. Inputs must never pass for clean."""

import re
from pathlib import Path

from coarsefine.config.reading import ReadOptions
from coarsefine.config.restoration import RESTORATIONS
from coarsefine.errors import CoarsefineError
from coarsefine.io.arrays.naming import CLEAN_NAMES, DEGRADED_NAMES
from coarsefine.io.folders.paired_folders import Pairs, find_folder_pairs, pair_files, stems
from coarsefine.io.paths import split_folders, subfolders

AMBIGUOUS_WORDS = {"x", "y", "source", "original"}
"""Words that also occur in the names of clean files."""
MARKED_SHARE = 0.2
REMEDY = (
    "Put pairs into two folders, inputs and targets, with the same file names, or name two such "
    "folders with --input-key and --target-key. Or give a folder of only the clean files."
)


def clean_or_paired(root: Path, options: ReadOptions) -> dict[str, Pairs]:
    """Return each split's pairs of an input file and a target file. A clean file is both."""
    input_key, target_key = options.input_key, options.target_key
    first = [input_key.lower()] if input_key else DEGRADED_NAMES
    second = [target_key.lower()] if target_key else CLEAN_NAMES
    for names, option in ((first, "--input-key"), (second, "--target-key")):
        for folder in (root, *split_folders(root).values()):
            if len(found := [sub for sub in subfolders(folder) if sub.name.lower() in names]) > 1:
                raise CoarsefineError(f"Choose between {found[0]} and {found[1]} with {option}.")
    if folders := find_folder_pairs(root, first, second):
        return {split: pair_files(*pair) for split, pair in folders.items()}
    if input_key or target_key:
        raise CoarsefineError(
            f"{root} has no two folders named {first[0]} and {second[0]}. Check --input-key and "
            "--target-key."
        )
    splits = {split: list(stems(folder)) for split, folder in split_folders(root).items()}
    if any(splits.values()) and (empty := [split for split in splits if not splits[split]]):
        raise CoarsefineError(
            f"The {empty[0]} split of {root} has no images. Fill it or remove it."
        )
    all_samples = [file for files in splits.values() for file in files]
    if pair := _matching_folders(root) or _marked_files(root, all_samples):
        raise CoarsefineError(f"{pair[0]} and {pair[1]} look like pairs' two sides. {REMEDY}")
    return {split: [(file, file) for file in files] for split, files in splits.items() if files}


def refuse_as_classes(root: Path) -> None:
    """Refuse folders such as noisy and clean, which are more likely pairs than classes."""
    names = {folder.name.lower() for folder in subfolders(split_folders(root).get("train", root))}
    has_both = names & set(DEGRADED_NAMES) and names & set(CLEAN_NAMES)
    if has_both and (pair := _matching_folders(root)):
        raise CoarsefineError(
            f"{pair[0]} and {pair[1]} look like pairs. Add --task {' or '.join(RESTORATIONS)}, or "
            "--task classify if they are classes."
        )


def _matching_folders(root: Path) -> list[Path]:
    """Return the two folders of the training split, if they have mostly the same file names."""
    folders = subfolders(split_folders(root).get("train", root))
    if len(folders) != 2:
        return []
    first, second = (set(stems(folder).values()) for folder in folders)
    return folders if len(first & second) > len(first | second) / 2 else []


def _marked_files(root: Path, files: list[Path]) -> list[Path]:
    """Return files with and without a word like gt or noisy in their path, if both are common."""
    path_words = [set(re.findall("[a-z]+", str(file.relative_to(root)).lower())) for file in files]
    for names in (CLEAN_NAMES, DEGRADED_NAMES):
        marks = [not found.isdisjoint(set(names) - AMBIGUOUS_WORDS) for found in path_words]
        if min(marks.count(True), marks.count(False)) >= max(1, MARKED_SHARE * len(files)):
            return [files[marks.index(True)], files[marks.index(False)]]
    return []
