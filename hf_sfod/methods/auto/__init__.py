"""The default method. See docs/methods/auto.md."""

from hf_sfod.methods.auto.method import Auto

__all__ = ["Auto"]
