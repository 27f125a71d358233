"""`prepare`: converts a benchmark's downloads or an annotation tool's export to a Parquet dataset."""

import hashlib
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from hf_sfod.data.archives import is_archive, list_archive
from hf_sfod.data.benchmarks.benchmark import DEFAULT_CONFIG, Benchmark, Configs, Download
from hf_sfod.data.benchmarks.catalog import find_benchmark, read_benchmark
from hf_sfod.data.card import render_dataset_card
from hf_sfod.data.directories import read_directory
from hf_sfod.data.file_tree import FileTree, scan_directory
from hf_sfod.data.files import File, is_hidden
from hf_sfod.data.options import PrepareOptions
from hf_sfod.data.shards import SplitSummary, write_split
from hf_sfod.errors import InputError
from hf_sfod.hub.upload import check_login, offer_retry, push_files
from hf_sfod.options import make_options
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory

logger = logging.getLogger(__name__)

_MANIFEST_ROLE = "dataset"
_CARD_FILE = "README.md"
_CARD_SIGNATURE = b"Converted by `hf-sfod prepare`"
_SHARD_DIRECTORY_PATTERN = f"data-{'?' * 16}"
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}


def _check_input_paths(paths: list[Path], output_dir: Path) -> None:
    if not paths:
        raise InputError("paths is empty. Give archives or directories.")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or directory. Check the path.")
        if path.resolve() == output_dir:
            raise InputError(f"{output_dir} is also the input. Choose another --output_dir.")


def _register_existing_dataset(output: OutputDirectory) -> None:
    """Add a prepared dataset that has no manifest to the manifest: its card, and the shards that the card refers to."""
    card_path = output.path / _CARD_FILE
    if output.list_files(_MANIFEST_ROLE) or not card_path.is_file():
        return
    card = card_path.read_bytes()
    if _CARD_SIGNATURE in card:
        paths = output.path.glob(f"{_SHARD_DIRECTORY_PATTERN}/*/*-?????.parquet")
        names = [path.relative_to(output.path).as_posix() for path in paths]
        shard_names = [name for name in names if name.rpartition("-")[0].encode() in card]
        output.register_files([_CARD_FILE, *shard_names], _MANIFEST_ROLE)


def _check_output_directory(output: OutputDirectory) -> None:
    if output.overwrite:
        _register_existing_dataset(output)
    elif not all(is_hidden(path.name) for path in output.path.iterdir()):
        raise InputError(f"{output.path} is not empty. Choose another --output_dir, or pass --overwrite_output_dir.")
    output.check_replaceable([_CARD_FILE])


def _list_inputs(paths: list[Path], temporary_directory: Path, stack: ExitStack) -> list[FileTree]:
    """List each input's files. Archive members are readable until `stack` closes."""
    trees = []
    for path in (path.absolute() for path in paths):
        if path.is_dir():
            tree = scan_directory(path)
            trees.append(tree)
            archives = [Path(file.location) for file in tree.files if is_archive(file.name) and not file.directory]
            if archives and not tree.images:  # a directory of downloaded archives
                trees += _list_inputs(archives, temporary_directory, stack)
        elif is_archive(path.name):
            trees.append(FileTree(str(path), list_archive(path, temporary_directory, stack)))
        else:
            trees.append(FileTree(str(path), [File(path.name, str(path))]))
    return trees


def _merge_trees(trees: list[FileTree]) -> FileTree:
    """Combine the inputs as subdirectories of one tree, so that `train.zip` and `val/` become splits."""
    if len(trees) == 1:
        return trees[0]
    files: dict[str, File] = {}
    for tree in trees:
        path = Path(tree.location)
        prefix = ""
        if path.is_dir():
            prefix = f"{path.name}/"
        elif is_archive(path.name):
            prefix = f"{path.name.partition('.')[0]}/"
        for file in tree.files:
            first_file = files.setdefault(prefix + file.name, file._replace(name=prefix + file.name))
            if first_file.location != file.location:
                raise InputError(f"{file.location} and {first_file.location} have the same name. Rename one input.")
    return FileTree(", ".join(tree.location for tree in trees), sorted(files.values()))


def _read_configs(trees: list[FileTree], download: Download, benchmark: Benchmark | None) -> tuple[list[str], Configs]:
    """Return the class names and the examples."""
    if benchmark:
        logger.info(f"Reading {benchmark.title}.")
        return list(benchmark.class_names), read_benchmark(benchmark, download)
    class_names, splits = read_directory(_merge_trees(trees), download.options)
    # `datasets` allows only word characters in a split name, and reserves `all`.
    names = {split: "all_images" if split == "all" else re.sub(r"\W", "_", split) for split in splits}
    return class_names, {DEFAULT_CONFIG: {names[split]: examples for split, examples in splits.items()}}


def _write_splits(configs: Configs, class_names: list[str], directory: Path) -> list[SplitSummary]:
    summaries = []
    for config, splits in configs.items():
        nonempty_splits = [split for split, examples in splits.items() if examples]
        for split in sorted(nonempty_splits, key=lambda name: (_SPLIT_ORDER.get(name, len(_SPLIT_ORDER)), name)):
            summary = SplitSummary(config, split, title=f"{config} {split}" if len(configs) > 1 else split)
            write_split(splits[split], class_names, directory, summary)
            summaries.append(summary)
    if not summaries:
        raise InputError("The benchmark's split lists contain no images. Download its files again.")
    return summaries


def _filter_default_config(summaries: list[SplitSummary]) -> list[SplitSummary]:
    return [summary for summary in summaries if summary.config == summaries[0].config]


def _check_split_sizes(summaries: list[SplitSummary], benchmark: Benchmark) -> list[str]:
    """Return a note for each split whose image count differs from the official one."""
    image_counts = {summary.name: summary.image_count for summary in summaries}
    return [
        f"Images in {split}: {image_counts.get(split, 0):,}, but the official split has {official_count:,}."
        for split, official_count in benchmark.official_sizes.items()
        if image_counts.get(split, 0) != official_count
    ]


def _report_split_overlap(summaries: list[SplitSummary]) -> list[str]:
    """Log the pairs of splits that have images in common, and return notes without file names for the card."""
    notes = []
    for first, second in combinations(summaries, 2):
        names = [name for digest, name in second.file_names_by_digest.items() if digest in first.file_names_by_digest]
        if names:
            note = f"Images in both {first.name} and {second.name}: {len(names):,}"
            logger.warning(f"{note} (first: {names[0]}).")
            notes.append(f"{note}.")
    return notes


def _collect_notes(summaries: list[SplitSummary], download: Download, benchmark: Benchmark | None) -> list[str]:
    default_summaries = _filter_default_config(summaries)
    notes = [*download.notes, *(_check_split_sizes(default_summaries, benchmark) if benchmark else ())]
    for note in notes:
        logger.warning(note)
    notes += _report_split_overlap(default_summaries)
    return notes + [note for summary in summaries for note in summary.notes]


def _check_redistribution(benchmark: Benchmark, private: bool) -> None:
    if not benchmark.forbids_redistribution:
        logger.warning(f"Before redistributing {benchmark.title}, read {benchmark.homepage} ({benchmark.license})")
    elif private:
        logger.warning(f"{benchmark.title}'s license forbids redistribution: do not grant access to the repository.")
    else:
        raise InputError(f"{benchmark.title}'s license forbids redistribution. Omit --hub_private_repo false.")


def _write_dataset(input_paths: list[Path], output: OutputDirectory, options: PrepareOptions) -> None:
    with ExitStack() as stack:
        trees = _list_inputs(input_paths, output.path, stack)
        download = Download([file for tree in trees for file in tree.files], options)
        benchmark = find_benchmark(download)
        if benchmark and options.push_to_hub:
            _check_redistribution(benchmark, options.hub_private_repo)
        class_names, configs = _read_configs(trees, download, benchmark)

        with output.stage_files(_MANIFEST_ROLE, remove_stale=True) as staging_directory:
            summaries = _write_splits(configs, class_names, staging_directory / "data")
            # `datasets` caches a directory by its basename and its card, so the card must change with the rows.
            digest = hashlib.sha256("".join(summary.digest for summary in summaries).encode()).hexdigest()
            shard_directory = f"data-{digest[:16]}"
            (staging_directory / "data").rename(staging_directory / shard_directory)
            title = benchmark.title if benchmark else output.path.name
            notes = _collect_notes(summaries, download, benchmark)
            card = render_dataset_card(title, benchmark, class_names, summaries, notes, shard_directory)
            (staging_directory / _CARD_FILE).write_text(card, encoding="utf-8")

    image_counts = ", ".join(f"{summary.name} {summary.image_count:,}" for summary in _filter_default_config(summaries))
    logger.info(
        f"Wrote {output.path}. Images: {image_counts}. Classes: {', '.join(class_names) or 'none (unlabeled)'}."
    )


def _push_dataset(output: OutputDirectory, repo_id: str, options: PrepareOptions) -> None:
    files = {name: output.path / name for name in output.list_files(_MANIFEST_ROLE)}
    retry_command = ["hf", "upload", repo_id, str(output.path), "--repo-type", "dataset"]
    for pattern in sorted({re.sub("/.*", "/*", name) for name in files}):
        retry_command += ["--include", pattern]
    if options.hub_private_repo:
        retry_command.append("--private")
    with offer_retry(output.path, retry_command, options.hub_token):
        url = push_files(
            files,
            repo_id,
            "dataset",
            options.hub_private_repo,
            options.hub_token,
            replaces=[f"{_SHARD_DIRECTORY_PATTERN}/*.parquet"],
            overwrite=options.hub_overwrite,
        )
    logger.info(f"Uploaded the dataset to {url}")


def prepare(paths: str | Path | Sequence[str | Path], output_dir: str | Path, **options: Any) -> Path:
    """Convert archives or directories to Parquet shards with a dataset card, and return the output directory.

    Args:
        paths: a benchmark's downloads, or any directory that `load_images` reads; archived or extracted.
        options: the fields of `PrepareOptions`, such as `name="foggy_cityscapes"` or `push_to_hub=True`.
    """
    prepare_options = make_options(PrepareOptions, options)
    output_dir = Path(output_dir).expanduser().resolve()
    input_paths = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
    _check_input_paths(input_paths, output_dir)
    with open_output_directory(output_dir, prepare_options.overwrite_output_dir) as output:
        _check_output_directory(output)
        repo_id = prepare_options.hub_dataset_id or output_dir.name
        if prepare_options.push_to_hub:
            repo_id = check_login(repo_id, prepare_options.hub_token, prepare_options.hub_private_repo, "dataset")
        _write_dataset(input_paths, output, prepare_options)
        if prepare_options.push_to_hub:
            _push_dataset(output, repo_id, prepare_options)
    return output_dir
