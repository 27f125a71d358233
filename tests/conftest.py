import os
from pathlib import Path

import pytest

# Some Hub mirrors set a timeout of decades, which overflows in httpcore2 2.19 when it opens a connection.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party samples, which is not part of the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "formats").is_dir():
        pytest.skip("the third-party samples in ../shared are absent")
    return directory


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A COCO dataset directory with 7 training and 5 validation images. Tests must not modify it."""
    from hf_sfod.data.scenes import write_scenes

    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory / "train", 7, seed=0)
    write_scenes(directory / "val", 5, seed=1)
    return directory


@pytest.fixture(scope="session")
def source_model(tmp_path_factory, scenes):
    """The directory of a small random detector with high- and low-confidence detections on `scenes`."""
    import model_factories
    from PIL import Image

    from hf_sfod import FasterRcnnImageProcessor, save_model
    from hf_sfod.models.batch_norm import estimate_statistics

    processor = FasterRcnnImageProcessor(64, 142)
    pixels = [processor.to_tensor(Image.open(path)) for path in sorted(scenes.glob("train/*.png"))]
    directory = tmp_path_factory.mktemp("source")
    save_model(
        model_factories.build_detector(pixels=pixels, prepare=lambda model: estimate_statistics(model, [pixels])),
        directory,
    )
    return directory
