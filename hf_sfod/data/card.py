"""The dataset card. Its metadata declares the shard paths for `load_dataset` and the Hub's viewer."""

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_sfod.data.benchmarks.benchmark import Benchmark
from hf_sfod.data.shards import SplitSummary
from hf_sfod.utils.text import escape_markdown


def _build_metadata(title: str, benchmark: Benchmark | None, splits: list[SplitSummary], shard_directory: str) -> dict:
    configs: dict[str, dict] = {}
    for split in splits:
        config = configs.setdefault(split.config, {"config_name": split.config, "data_files": []})
        config["data_files"].append({"split": split.name, "path": f"{shard_directory}/{split.config}/{split.name}-*"})
    configs[splits[0].config]["default"] = True
    return {
        "pretty_name": title,
        **({"license": "other"} if benchmark else {}),
        "task_categories": ["object-detection"],
        "tags": ["hf_sfod"],
        "configs": list(configs.values()),
    }


def render_dataset_card(
    title: str,
    benchmark: Benchmark | None,
    class_names: list[str],
    splits: list[SplitSummary],
    notes: list[str],
    shard_directory: str,
) -> str:
    """Return the text of README.md, with `title`, `class_names` and `notes` escaped.

    Args:
        splits: the default config's come first.
        notes: published as they are, so they must not contain paths or file names.
    """
    environment = Environment(
        loader=PackageLoader("hf_sfod.data"), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(escape_markdown=escape_markdown, format_count="{:,}".format)
    metadata = yaml.safe_dump(_build_metadata(title, benchmark, splits, shard_directory), sort_keys=False)
    return environment.get_template("dataset_card.md.jinja").render(
        metadata=metadata, title=title, benchmark=benchmark, class_names=class_names, splits=splits, notes=notes
    )
