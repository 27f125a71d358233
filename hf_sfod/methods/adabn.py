"""AdaBN: BatchNorm's statistics, estimated again on the target images (Li et al., 2016)."""

from dataclasses import dataclass
from typing import Any

from hf_sfod.errors import InputError
from hf_sfod.methods.base import ImageSampler, Method, register_method
from hf_sfod.models.batch_norm import estimate_statistics
from hf_sfod.models.detector import Detector
from hf_sfod.options import option, require_positive


@register_method("adabn")
@dataclass
class AdaBN(Method):
    summary = "AdaBN: BatchNorm's statistics are estimated again on the target images, with no training."
    citation = """@article{li2016revisiting,
  title = {Revisiting Batch Normalization For Practical Domain Adaptation},
  author = {Li, Yanghao and Wang, Naiyan and Shi, Jianping and Liu, Jiaying and Hou, Xiaodi},
  journal = {arXiv preprint arXiv:1603.04779},
  year = {2016}
}"""
    result = "student"
    trains = False

    statistics_images: int = option(1024, "the most images on which the statistics are estimated")

    def __post_init__(self) -> None:
        require_positive(self, "statistics_images")

    def check(self, config: Any) -> None:
        if not config.source_statistics:
            raise InputError(
                "adabn needs BatchNorm statistics from source training, but this model's were frozen or are absent "
                "(source_statistics is false), and replacing them can destroy its accuracy. Use --method auto."
            )

    def start(self, model: Detector, modules: Any, sample: ImageSampler) -> None:
        estimate_statistics(model, sample(self.statistics_images))
