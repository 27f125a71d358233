"""Helpers without knowledge of models, datasets or training."""
