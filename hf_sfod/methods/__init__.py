"""Adaptation methods: options and losses, one file each. Importing a file registers its method."""

from hf_sfod.methods.adabn import AdaBN
from hf_sfod.methods.auto import Auto
from hf_sfod.methods.base import METHODS, Method, get_method_class, register_method
from hf_sfod.methods.irg import IRG
from hf_sfod.methods.lpld import LPLD
from hf_sfod.methods.lpu import LPU
from hf_sfod.methods.mean_teacher import MeanTeacher
from hf_sfod.methods.pseudo_label import PseudoLabel
from hf_sfod.methods.step import Step
from hf_sfod.methods.supervised import Supervised
from hf_sfod.models.detector import Losses

__all__ = [
    "IRG",
    "LPLD",
    "LPU",
    "METHODS",
    "AdaBN",
    "Auto",
    "Losses",
    "MeanTeacher",
    "Method",
    "PseudoLabel",
    "Step",
    "Supervised",
    "get_method_class",
    "register_method",
]
