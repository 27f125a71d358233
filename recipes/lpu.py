"""Adapt a detector with LPU, which learns from low-confidence pseudo-labels (docs/methods/lpu.md).

    accelerate launch recipes/lpu.py --model_name_or_path SOURCE --dataset_name DATA --output_dir OUT

`--help` lists the options. To change the method, copy this file and replace the line that sets `METHOD_CLASS` with a
subclass. Its fields become options, and its loss terms appear in log.jsonl (docs/recipes.md):

    from dataclasses import dataclass

    @dataclass
    class CustomLPU(hf_sfod.LPU):
        squared_weight: float = hf_sfod.option(0.1, "the weight of the squared loss")

        def losses(self, step):
            losses = super().losses(step)  # by name, each of shape (batch_size,)
            return {**losses, "squared": self.squared_weight * sum(losses.values()) ** 2}

    METHOD_CLASS = CustomLPU
"""

import hf_sfod
from hf_sfod.cli import console
from hf_sfod.cli.runs import announce

METHOD_CLASS = hf_sfod.LPU


def main() -> None:
    args = hf_sfod.parse_recipe_arguments(METHOD_CLASS)
    args.check_destinations()  # fail before anything is downloaded or loaded

    # Load the source model and the unlabeled target images.
    model = hf_sfod.load_model(args.model_name_or_path, revision=args.model_revision)
    images = hf_sfod.load_images(args.dataset_name, args.split, args.data_options)

    # Build the method: its hyperparameters and its losses.
    method = METHOD_CLASS(**args.method_options)

    # Adapt, and save the model with its card.
    result = hf_sfod.adapt(
        model,
        images,
        args.output_dir,
        method=method,
        # Evaluate on labeled images before training and after each epoch. They do not affect the weights.
        eval_dataset_name=args.eval_dataset_name,
        # Push to the Hub, if the model passes the health checks.
        push_to_hub=args.push_to_hub,
        **args.adapt_options,
    )
    announce(result)


if __name__ == "__main__":
    with console():  # prints log messages, and an InputError as one line
        main()
