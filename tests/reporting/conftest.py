import json
import shutil

import pytest
import runs

import hf_sfod
from hf_sfod.reporting import charts

MARKUP_CLASS_NAMES = ["<script>", "_$\\price{$", "標識 & " + "long" * 20]
MARKUP_FILE_NAME = "<img src=x onerror=alert(1)> & $x$.png"


@pytest.fixture(scope="session")
def reported_run(tmp_path_factory, scenes, source_model):
    """A read-only LPLD run directory with its report. Its class names and one file name contain markup."""
    root = tmp_path_factory.mktemp("reported_run")
    dataset = shutil.copytree(scenes, root / "data")
    annotation_path = dataset / "val" / "_annotations.coco.json"
    coco = json.loads(annotation_path.read_text())
    for category, name in zip(coco["categories"], MARKUP_CLASS_NAMES):
        category["name"] = name
    (dataset / "val" / coco["images"][0]["file_name"]).rename(dataset / "val" / MARKUP_FILE_NAME)
    coco["images"][0]["file_name"] = MARKUP_FILE_NAME
    annotation_path.write_text(json.dumps(coco))
    (dataset / "train" / annotation_path.name).unlink()

    model = hf_sfod.load_model(source_model)
    model.config.id2label = dict(enumerate(MARKUP_CLASS_NAMES))
    model.config.label2id = {name: label for label, name in enumerate(MARKUP_CLASS_NAMES)}
    hf_sfod.save_model(model, root / "source")
    runs.adapt(root / "source", dataset, root / "run", eval_dataset_name=dataset, learning_rate=1e-3)
    hf_sfod.report(root / "run")
    return root / "run"


@pytest.fixture
def run_directory(reported_run, tmp_path):
    """A writable copy of `reported_run`, without the report."""
    return shutil.copytree(reported_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*", "report.html"))


@pytest.fixture
def markup_names():
    return [*MARKUP_CLASS_NAMES, MARKUP_FILE_NAME]


@pytest.fixture
def disable_charts(monkeypatch):
    """Skip matplotlib, which takes most of the time of a small report, in tests that read only text."""
    monkeypatch.setattr(charts, "_render_svg", lambda *arguments: b"")
