"""The base class of methods, and their registry."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

from torch import Tensor, nn

from hf_sfod.errors import InputError
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Detector, Losses
from hf_sfod.options import require_choices
from hf_sfod.structures import Detections, ImageBatch

ImageSampler = Callable[[int], Iterable[ImageBatch]]
"""Given a count, yields up to that many target images in batches. It yields the same images each time."""

# Transformer detectors are trained with AdamW and a tight gradient norm, as DETR is.
QUERY_DETECTOR_SCHEDULE: dict[str, Any] = {
    "optim": "adamw",
    "learning_rate": 2e-5,
    "per_device_train_batch_size": 4,
    "max_grad_norm": 0.1,
}


def require_roi_head(config: Any, feature: str, alternative: str) -> None:
    """Raise `InputError` if the model's regions are queries, from which `feature` cannot pool."""
    if not config.has_roi_head:
        raise InputError(f"{feature} needs an RoI head, which {config.architecture} does not have. Use {alternative}.")


@dataclass
class Method:
    """A method's options, as fields, and its losses. It does not handle devices, processes or files."""

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    citation: ClassVar[str] = ""
    result: ClassVar[Literal["teacher", "student"]] = "teacher"
    trains: ClassVar[bool] = True
    guarded: ClassVar[bool] = False  # stop when a health check fails, and return the last healthy model
    # Whether a GPU run chooses the batch size and the precision. A published method keeps its published ones.
    tunes_for_device: ClassVar[bool] = False
    # Whether the paper defines the method on an RoI head's proposals, so that on queries it is an analogue.
    is_defined_on_proposals: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        method = super().__new__(cls)
        positional_names = [field.name for field in fields(cls)][: len(args)]
        vars(method)["_explicit_names"] = frozenset([*positional_names, *kwargs])
        return method

    def __init_subclass__(cls) -> None:
        # A subclass of a published method must not inherit the paper's name, summary or citation on a model card.
        for attribute, default in (("name", cls.__name__), ("summary", ""), ("citation", "")):
            setattr(cls, attribute, vars(cls).get(attribute, default))

    def __post_init__(self) -> None:
        require_choices(self)

    def update_options(self, options: dict[str, Any]) -> None:
        """Set and validate `options`, as if they had been passed to the constructor."""
        vars(self).update(options, _explicit_names=vars(self)["_explicit_names"].union(options))
        self.__post_init__()

    def get_model_defaults(self, config: Any) -> dict[str, Any]:
        """Return the options whose defaults differ for a model with this config."""
        return {}

    def apply_model_defaults(self, config: Any) -> None:
        """Apply `get_model_defaults` to the options that neither the user nor a user's subclass has set."""
        user_classes = [base for base in type(self).__mro__ if not base.__module__.startswith("hf_sfod.")]
        explicit_names = vars(self)["_explicit_names"].union(*map(vars, user_classes))
        field_defaults = {field.name: field.default for field in fields(self)}
        for name, value in self.get_model_defaults(config).items():
            if name not in explicit_names and getattr(self, name) == field_defaults[name]:
                setattr(self, name, value)

    def get_summary(self, config: Any) -> str:
        """Return the model card's description of the method on a model with this config."""
        if config.has_roi_head or not self.is_defined_on_proposals:
            return self.summary
        note = "This is an analogue of the published method, with the model's queries in place of region proposals."
        return f"{self.summary} {note}".strip()

    def losses(self, step: Step) -> Losses:
        raise NotImplementedError

    def schedule(self, config: Any, images: int | None) -> dict[str, Any]:
        """Return defaults for the training options that the user leaves unset: the papers', except on `-lite`.

        Args:
            images: the dataset's image count, if known.
        """
        if not config.has_roi_head:
            return {**QUERY_DETECTOR_SCHEDULE, "num_train_epochs": 4}
        batch_size, epoch_count = (4, 4) if config.architecture.endswith("-lite") else (1, 10)
        return {"learning_rate": 1e-3, "per_device_train_batch_size": batch_size, "num_train_epochs": epoch_count}

    def check(self, config: Any) -> None:
        """Raise `InputError` if the method cannot work on a model with this config."""

    def build_modules(self, model: Any) -> nn.Module:
        """Return the method's layers and buffers. They are trained and checkpointed, but are not in the result."""
        return nn.Module()

    def start(self, model: Detector, modules: Any, sample: ImageSampler) -> str | None:
        """Run once, before the teacher is copied from `model`. To end the run without training, return the reason."""
        return None

    def get_fixed_labels(self, step: Step) -> Detections | None:
        """Return `step.fixed_labels`. This runs before `losses` and is never compiled, so it may look up a cache."""
        return None

    def compute_reference_labels(
        self, teacher: Detector, modules: Any, batches: Iterable[ImageBatch]
    ) -> list[tuple[Tensor, Detections]] | None:
        """Return each image with the labels that replace the source model's detections in the health checks."""
        return None

    def teacher_keep(self, images: int, boundary: bool) -> float | None:
        """Return the EMA decay of the teacher's update after this step, or None for no update.

        Args:
            images: the count of training images since the last update.
            boundary: whether an epoch or the run ends with this step.
        """
        return None


METHODS: dict[str, type[Method]] = {}


def register_method[MethodClass: type[Method]](name: str) -> Callable[[MethodClass], MethodClass]:
    """Decorate a `Method` dataclass to offer it as `--method name`, with its fields as options."""

    def register_class(method: MethodClass) -> MethodClass:
        if name in METHODS and METHODS[name].__module__ != method.__module__:
            raise InputError(f"there is already a method named {name!r}. Choose another name.")
        method.name = name
        METHODS[name] = method
        return method

    return register_class


def get_method_class(name: str) -> type[Method]:
    for candidate in (name, name.lower().replace("-", "_")):
        if candidate in METHODS:
            return METHODS[candidate]
    raise InputError(f"there is no method {name!r}. Choose from: {', '.join(sorted(METHODS))}.")
