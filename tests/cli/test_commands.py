import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import synthetic_datasets
import torch
from PIL import Image
from pycocotools.coco import COCO

import hf_sfod

CONFIG_PATHS = sorted(Path(__file__).parents[2].glob("recipes/configs/*/*.yaml"))
ONE_STEP_ARGUMENTS = "--max_steps 1 --image_size 64 --disable_tqdm --save_steps 0"


def read_json(path):
    return json.loads(Path(path).read_text())


def read_weight_bytes(directory):
    return Path(directory, "model.safetensors").read_bytes()


def test_evaluate_prints_one_json_object_or_a_table(run_cli):
    scores = json.loads(run_cli("evaluate --model_name_or_path model --dataset_name data --json --device CPU"))
    assert scores["metric"] == "voc07"
    assert scores["map_50"] == pytest.approx(np.mean(list(scores["per_class"].values())))
    table = run_cli("evaluate --model_name_or_path model --dataset_name data --metric COCO --split train")
    assert all(word in table for word in ("car", "person", "sign", "AP75"))


def test_predict_writes_coco_boxes_that_match_the_model_under_any_class_order(run_cli):
    run_cli("predict --model_name_or_path model --dataset_name data --output_dir out --draw")
    predictions = COCO("out/predictions.json")
    assert len(predictions.imgs) == len(list(Path("out/pictures").rglob("*.jpg"))) == 5
    assert min(annotation["score"] for annotation in predictions.anns.values()) > 0.5
    labels = read_json("out/predictions.json")
    for category in labels["categories"]:
        category.update(id=9 - category["id"], name=category["name"].upper())
    for annotation in labels["annotations"]:
        annotation["category_id"] = 9 - annotation["category_id"]
        del annotation["score"]
    Path("data/val/_annotations.coco.json").write_text(json.dumps(labels))
    assert hf_sfod.evaluate("model", "data", metric="voc")["map_50"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("format", "image_directory", "label_pattern"),
    [("voc", "JPEGImages", "Annotations/*"), ("yolo", "images/train", "labels/train/*")],
)
def test_predict_labels_load_as_the_same_boxes_after_review(run_cli, format, image_directory, label_pattern):
    run_cli(f"predict --model_name_or_path model --dataset_name data/val --output_dir out --format {format}")
    shutil.copytree("data/val", f"out/{image_directory}", ignore=shutil.ignore_patterns("*.json"))
    for path in Path("out").glob(label_pattern):
        path.write_text(path.read_text() + "\n")
    for row, prediction in zip(hf_sfod.load_labelled("out"), hf_sfod.predict("model", "data/val"), strict=True):
        boxes = np.array(row["objects"]["bbox"]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        np.testing.assert_allclose(boxes, prediction.boxes, atol=0.02)


def test_train_replace_classes_keeps_the_weights_of_synonyms(run_cli):
    source_model = hf_sfod.load_model("model")
    source_model.config.id2label = {0: "motorcycle", 1: "traffic light", 2: "bus"}
    hf_sfod.save_model(source_model, "source")
    class_map = "car=Traffic_Light person=tram sign=motorbike"
    arguments = f"--replace_classes --class_map {class_map} --learning_rate 0 {ONE_STEP_ARGUMENTS}"
    run_cli(f"train --model_name_or_path source --dataset_name data --output_dir out {arguments}")
    model = hf_sfod.load_model("out")
    assert model.config.class_names == ["Traffic_Light", "tram", "motorbike"]
    assert torch.equal(model.classifier.weight[[0, 2, 3]], source_model.classifier.weight[[1, 0, 3]])
    assert torch.equal(model.regressor.weight[8:12], source_model.regressor.weight[0:4])
    assert not torch.equal(model.classifier.weight[1], source_model.classifier.weight[2])


@pytest.mark.parametrize("config_path", CONFIG_PATHS, ids=lambda path: "/".join(path.parts[-2:]))
def test_packaged_config_runs_one_step(run_cli, config_path):
    command = "train" if config_path.stem == "source" else "adapt"
    name = f"{config_path.parent.name}/{config_path.stem}"
    run_cli(
        f"{command} --config {name} --model_name_or_path model --dataset_name data --output_dir out "
        f"{ONE_STEP_ARGUMENTS}"
    )
    assert read_json("out/run.json")["method"] == config_path.stem.replace("source", "supervised")
    assert read_weight_bytes("out") != read_weight_bytes("model")


@pytest.mark.slow
def test_benchmark_commands_run_on_synthetic_cityscapes(run_cli):
    for name in ("cityscapes", "foggy_cityscapes"):
        archives = synthetic_datasets.write_archives(
            getattr(synthetic_datasets, f"build_{name}")(), Path("downloads", name)
        )
        run_cli(f"prepare {' '.join(map(str, archives))} --output_dir data/{name}")
    run_cli(f"train --config foggy_cityscapes/source --pretrained false --output_dir source {ONE_STEP_ARGUMENTS}")
    run_cli(f"adapt --config foggy_cityscapes/lpld --model_name_or_path source --output_dir out {ONE_STEP_ARGUMENTS}")
    record = read_json("out/run.json")
    assert (record["architecture"], record["images"]) == ("resnet50-c4", 2)
    assert read_weight_bytes("out") != read_weight_bytes("source")
    scores = json.loads(run_cli("evaluate --model_name_or_path out --dataset_name data/foggy_cityscapes --json"))
    assert {"car", "person"} <= set(scores["per_class"])


@pytest.mark.slow
def test_demo_prints_its_scores_and_overwrites_only_its_files(run_cli):
    run_cli("demo --images 12 --method adabn")
    Path("demo/source/notes.txt").write_text("user")
    with pytest.raises(SystemExit):
        run_cli("demo --images 8")
    output = run_cli("demo --images 8 --overwrite_output_dir")
    assert "synthetic" in output
    assert f"{100 * hf_sfod.evaluate('demo/adapted', 'demo/foggy')['map_50']:5.1f}" in output.splitlines()[3]
    assert Image.open("demo/before_and_after.png").width > 600
    assert sorted(path.name for path in Path("demo/foggy/train").iterdir()) == [f"{index:04}.png" for index in range(4)]
    assert Path("demo/source/notes.txt").read_text() == "user"


@pytest.mark.parametrize(("user_directory", "destination"), [("model", "runs/source"), ("data", "runs/clear")])
def test_demo_never_replaces_the_users_model_or_images(run_cli, capsys, user_directory, destination):
    shutil.copytree(user_directory, destination)
    with pytest.raises(SystemExit):
        run_cli("demo --output_dir runs --overwrite_output_dir")
    assert "never replaced" in capsys.readouterr().err
    assert list(Path("runs").iterdir()) == [Path(destination)]
