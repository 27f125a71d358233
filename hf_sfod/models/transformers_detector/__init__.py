"""The DETR-family detectors of transformers, behind the `Detector` interface."""
