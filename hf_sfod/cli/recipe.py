"""The public argument parser of the recipe scripts."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_sfod.cli.adapt import AdaptParser
from hf_sfod.cli.parser import get_explicit_options
from hf_sfod.data import DataOptions
from hf_sfod.methods import Method
from hf_sfod.options import split_options
from hf_sfod.training.inputs import resolve_dataset
from hf_sfod.training.options import TrainingOptions
from hf_sfod.training.run import Run


@dataclass
class RecipeArguments:
    """The options of a recipe, grouped by the call that takes them."""

    model_name_or_path: str
    model_revision: str | None
    dataset_name: str
    split: str | None
    output_dir: str
    eval_dataset_name: str | None
    push_to_hub: bool
    data_options: DataOptions  # for `load_images`
    method_options: dict[str, Any]  # for the method's constructor
    adapt_options: dict[str, Any]  # the remaining keyword options of `adapt`

    def check_destinations(self) -> None:
        """Raise the `InputError` with which `adapt` would refuse `output_dir` or the Hub repository.

        Every launched process must call this. It loads neither the model nor the images.
        """
        training_values, _ = split_options(self.adapt_options, TrainingOptions, DataOptions)
        options = TrainingOptions(push_to_hub=self.push_to_hub, **training_values)
        dataset = resolve_dataset(self.dataset_name, self.split, self.data_options)
        with Run(
            self.model_name_or_path, dataset, self.output_dir, options, is_supervised=False
        ).lock_output_directory():
            pass


def parse_recipe_arguments(method_class: type[Method], argv: list[str] | None = None) -> RecipeArguments:
    """Parse the options of `hf-sfod adapt`, with each field of `method_class` as an option.

    Args:
        method_class: any `Method` dataclass. It need not be registered, and accepts the configs of the built-in
            method that it derives from.
        argv: by default `sys.argv[1:]`.
    """
    parser = AdaptParser(method_class, argv)
    parser.prog = Path(sys.argv[0]).name
    parser.description = f"Adapt a detector to unlabeled images with {method_class.__name__}."
    args, _ = parser.parse_run(method_class)
    data_values = get_explicit_options(DataOptions, args)
    training_values = get_explicit_options(TrainingOptions, args)
    eval_dataset_name = training_values.pop("eval_dataset_name", None)
    push_to_hub = training_values.pop("push_to_hub", False)
    return RecipeArguments(
        model_name_or_path=args.model_name_or_path,
        model_revision=training_values.get("model_revision"),
        dataset_name=args.dataset_name,
        split=training_values.get("split"),
        output_dir=args.output_dir,
        eval_dataset_name=eval_dataset_name,
        push_to_hub=push_to_hub,
        data_options=DataOptions(**data_values),
        method_options=get_explicit_options(method_class, args),
        adapt_options=training_values | data_values,
    )
