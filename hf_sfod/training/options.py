"""The options of a run. Names follow transformers' `TrainingArguments` where it has an equivalent."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from hf_sfod.data import DataOptions
from hf_sfod.errors import InputError
from hf_sfod.evaluation.inference import check_image_size
from hf_sfod.options import (
    BOOLEAN_LITERALS,
    option,
    require,
    require_choices,
    require_fractions,
    require_non_negative,
    require_positive,
)


@dataclass
class OptimizationOptions:
    """The options that determine the weights. The method supplies defaults for those that are None."""

    learning_rate: float = option(None, "The peak learning rate. The default is scaled to the global batch size.")
    num_train_epochs: float = option(None, "The number of epochs.")
    max_steps: int | None = option(None, "The number of optimizer steps. Overrides --num_train_epochs.")
    per_device_train_batch_size: int = option(None, "The number of images per process and forward pass.")
    gradient_accumulation_steps: int = option(1, "The number of forward passes per optimizer step.")
    optim: Literal["sgd", "adamw"] | None = option(None, "The optimizer.")
    momentum: float = option(0.9, "The momentum of SGD.")
    weight_decay: float = option(1e-4, "The weight decay.")
    lr_scheduler_type: Literal["constant", "cosine", "step"] | None = option(
        None, "The learning rate schedule. step divides the learning rate by 10 after 5/7 of the steps."
    )
    warmup_steps: float = option(None, "The number of linear warmup steps, or if below 1, their fraction of the run.")
    max_grad_norm: float | None = option(None, "Clip the gradient to this L2 norm.")
    seed: int = option(42, "The seed for shuffling, augmentation, sampling and weight initialization.")
    image_size: int | None = option(None, "The length of the shorter image side in pixels. Saved with the model.")
    class_names: list[str] | None = option(None, "Keep only these classes of the model. The others become background.")
    bf16: bool | None = option(None, "Use mixed precision with bfloat16. The default on a GPU for train and auto.")
    fp16: bool = option(False, "Use mixed precision with float16, on a GPU.")


@dataclass
class TrainingOptions(OptimizationOptions):
    """All options of `train` and `adapt`, except those of the method and of `DataOptions`."""

    model_revision: str | None = option(None, "The branch, tag or commit hash of a Hub model.")
    split: str | None = option(None, "The training split. By default train, or the only split.")
    eval_dataset_name: Any = option(
        None, "A labeled dataset to evaluate on before training and after each epoch. It does not affect the weights."
    )
    eval_split: str | None = option(None, "The evaluation split. By default validation, else test.")
    eval_dataset_config_name: str | None = option(
        None, "The config of the evaluation dataset. If that is the training dataset, the default is its config."
    )
    metric: Literal["voc07", "voc", "coco"] = option("voc07", "The AP definition for evaluation.")
    logging_steps: int = option(20, "The number of steps per log entry.")
    report_to: list[str] | None = option(None, "Experiment trackers, such as tensorboard, trackio or wandb.")
    run_name: str | None = option(None, "The run name for trackers. By default the name of --output_dir.")
    disable_tqdm: bool = option(False, "Hide the progress bar.")
    save_steps: int | None = option(
        None, "The number of steps between checkpoints, or 0 for none. By default 500, or one epoch if shorter."
    )
    save_total_limit: int = option(2, "The maximum number of checkpoints. Older ones are deleted.")
    resume_from_checkpoint: str | None = option(None, "A checkpoint directory, or latest.")
    overwrite_output_dir: bool = option(False, "Replace the model, log and checkpoints of a run in --output_dir.")
    push_to_hub: bool = option(False, "Upload the model, its image processor and its model card.")
    hub_model_id: str | None = option(None, "The Hub repository. By default the name of --output_dir.")
    hub_private_repo: bool = option(True, "Create the Hub repository as private.")
    hub_overwrite: bool = option(False, "Replace model files in the Hub repository that this run did not upload.")
    hub_allow_unhealthy: bool = option(False, "Upload the model even if it fails a health check.")
    dataloader_num_workers: int | None = option(
        None, "The number of image-loading threads. The default depends on the device and the core count."
    )
    num_threads: int | None = option(None, "The number of compute threads per process. By default one per core.")
    torch_compile: bool = option(False, "Compile the training step, with CUDA graphs on a GPU.")

    def __post_init__(self) -> None:
        if self.max_steps == -1:  # the sentinel for "unset" in TrainingArguments
            self.max_steps = None
        if isinstance(self.report_to, str):
            self.report_to = [self.report_to]
        if self.class_names is not None:
            self.class_names = [self.class_names] if isinstance(self.class_names, str) else list(self.class_names)
        self.resume_from_checkpoint = _parse_resume_option(self.resume_from_checkpoint)
        require_choices(self)
        require_positive(self, "num_train_epochs max_steps per_device_train_batch_size gradient_accumulation_steps")
        require_positive(self, "max_grad_norm logging_steps save_total_limit num_threads")
        require_non_negative(self, "learning_rate weight_decay warmup_steps save_steps dataloader_num_workers")
        require_fractions(self, "momentum")
        require(self, "seed", lambda seed: 0 <= seed < 2**32, "from 0 to 4294967295")
        check_image_size(self.image_size)
        if self.bf16 and self.fp16:
            raise InputError("--bf16 and --fp16 are mutually exclusive. Choose one.")

    def with_defaults(self, defaults: dict[str, Any]) -> TrainingOptions:
        """Return a copy in which each option that is None has its value from `defaults`."""
        defaults = {"optim": "sgd", "lr_scheduler_type": "constant", "warmup_steps": 0, **defaults}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


def _parse_resume_option(value: object) -> str | None:
    """Accept a boolean, as `Trainer.train` does. YAML configs and the command line pass it as a string."""
    text = str(value or False).lower()
    if text in BOOLEAN_LITERALS:
        return "latest" if BOOLEAN_LITERALS[text] else None
    return "latest" if text == "latest" else str(value)


def build_eval_data_options(options: TrainingOptions, data_options: DataOptions, dataset: Any) -> DataOptions:
    """Return the options for the evaluation dataset. It inherits a config and a revision only if it is `dataset`."""
    if not (isinstance(dataset, str) and dataset == options.eval_dataset_name):
        data_options = replace(data_options, dataset_config_name=None, dataset_revision=None)
    config_name = options.eval_dataset_config_name or data_options.dataset_config_name
    return replace(data_options, dataset_config_name=config_name)
