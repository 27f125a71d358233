"""Faster R-CNN: its configuration, layers and image processor."""
