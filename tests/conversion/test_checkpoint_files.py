"""Reading checkpoint files, and locating the detector in them."""

import argparse
import collections
import datetime
import enum
import functools
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import hf_sfod
from hf_sfod import InputError
from hf_sfod.cli import run_command
from hf_sfod.conversion.checkpoints import read_checkpoint_file
from hf_sfod.conversion.model_selection import select_model

SIGNATURE_KEY = "proposal_generator.rpn_head.objectness_logits.weight"
BIAS_KEYS = ("proposal_generator.rpn_head.objectness_logits.bias", "roi_heads.box_predictor.cls_score.bias")
save_legacy_torch = functools.partial(torch.save, _use_new_zipfile_serialization=False)


class Precision(enum.Enum):
    HALF = 16


class AttributeDict(dict):
    pass


def save_pickle(content, path, protocol=None):
    path.write_bytes(pickle.dumps(content, protocol))


def build_python2_pickle(values):
    """Return `{"blobs": {"w": values}}` as Python 2 pickled it, with the array's bytes in a `str`."""
    data = values.tobytes()
    return (
        b"\x80\x02}U\x05blobs}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K%c\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U%c%btbss." % (len(values), len(data), data)
    )


def build_state_dict(value, prefix="", size=2):
    """Return the tensors that identify a Detectron2 model, filled with `value`."""
    return {prefix + name: torch.full((size,), float(value)) for name in (SIGNATURE_KEY, *BIAS_KEYS)}


def select_from_content(content, directory, key_prefix=None):
    torch.save(content, directory / "model.pth")
    return select_model(read_checkpoint_file(directory / "model.pth"), key_prefix)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda values, path: path.write_bytes(build_python2_pickle(values)),
        lambda values, path: save_pickle({"model": {"w": values}, "best": np.float64(0.4)}, path, 2),
        lambda values, path: save_pickle({"model": {"w": values}, "names": np.array(["car"])}, path, 4),
        lambda values, path: save_pickle({"model": {"w": values}, "__author__": "name"}, path, 5),
        lambda values, path: torch.save({"w": torch.tensor(values)}, path),
        lambda values, path: torch.save({"w": torch.tensor(values)}, path, pickle_protocol=5),
        lambda values, path: save_legacy_torch({"w": torch.tensor(values)}, path),
        lambda values, path: safetensors.torch.save_file({"w": torch.tensor(values)}, path),
    ],
    ids=["python2", "pickle2", "pickle4", "pickle5", "torch", "torch_pickle5", "legacy_torch", "safetensors"],
)
def test_read_checkpoint_file_detects_the_format(write_file, tmp_path):
    values = np.array([-1.5, 0.1, 3], np.float32)
    write_file(values, tmp_path / "model.bin")
    [state_dict] = read_checkpoint_file(tmp_path / "model.bin").state_dicts.values()
    assert {name: tensor.tolist() for name, tensor in state_dict.items()} == {"w": values.tolist()}


@pytest.mark.parametrize("save", [torch.save, save_legacy_torch])
def test_read_checkpoint_file_preserves_dtypes_views_and_parameters(save, tmp_path):
    matrix = torch.arange(24.0).reshape(4, 6)
    dtypes = (torch.double, torch.half, torch.bfloat16, torch.long, torch.int, torch.short, torch.uint8, torch.bool)
    state_dict = torch.nn.BatchNorm2d(3).state_dict(keep_vars=True)
    state_dict |= {"matrix": matrix, "view": matrix.T[1::2, 1:], "empty": torch.ones(0, 3)}
    state_dict |= {str(dtype): matrix.to(dtype) for dtype in (*dtypes, torch.int8)}
    save({"model": state_dict}, tmp_path / "model.pth")
    tensors = read_checkpoint_file(tmp_path / "model.pth").state_dicts["model."]
    torch.testing.assert_close(tensors, dict(state_dict), rtol=0, atol=0)


@pytest.mark.parametrize("save", [torch.save, save_legacy_torch])
def test_read_checkpoint_file_skips_the_objects_of_a_lightning_checkpoint(save, tmp_path):
    hyperparameters = AttributeDict(
        root=Path("data"),
        arguments=argparse.Namespace(lr=0.1),
        started=datetime.datetime(2026, 1, 1),
        precisions={Precision.HALF: {1, 2}},
        milestones=collections.Counter([8, 11]),
        losses=collections.deque([0.5]),
        history=collections.defaultdict(list, loss=[0.5]),
        optimizer=functools.partial(torch.optim.SGD, lr=0.1),
        device=torch.device("cpu"),
        dtype=torch.float16,
        criterion=torch.nn.MSELoss(),
        generator=np.random.default_rng(0),
    )
    hyperparameters["cycle"] = hyperparameters
    content = {"state_dict": AttributeDict(w=torch.arange(3)), "hyper_parameters": hyperparameters}
    save(content, tmp_path / "last.ckpt")
    state_dicts = read_checkpoint_file(tmp_path / "last.ckpt").state_dicts
    assert state_dicts["state_dict."]["w"].tolist() == [0, 1, 2]


def test_read_checkpoint_file_rejects_a_legacy_file_truncated_at_any_offset(tmp_path):
    path = tmp_path / "model.pth"
    save_legacy_torch({"small": torch.ones(2), "large": torch.ones(150)}, path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(InputError, match="truncated"):
            read_checkpoint_file(path)


@pytest.mark.parametrize("save", [torch.save, save_legacy_torch, save_pickle])
def test_convert_does_not_run_code_from_the_file(save, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    save({"model": FileCreator()}, tmp_path / "model.pth")
    with pytest.raises(InputError, match=r"would run _?io.open"):
        hf_sfod.convert(tmp_path / "model.pth", tmp_path / "model")
    save({"model": {"w": np.ones(1)}, "callback": FileCreator()}, tmp_path / "model.pth")
    assert list(read_checkpoint_file(tmp_path / "model.pth").state_dicts) == ["model."]
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("prefix", ["", "detector.", "module._orig_mod.", "net.model.", "rcnn_"])
@pytest.mark.parametrize("container_keys", [[], ["state_dict"], ["weights"], ["trainer", "network"]])
def test_select_model_removes_any_nesting_and_prefix(prefix, container_keys, tmp_path):
    content = build_state_dict(1, prefix)
    for key in container_keys:
        content = {key: content, "best_loss": torch.tensor(0.5)}
    stored_model = select_from_content(content, tmp_path)
    assert stored_model.library == "detectron2"
    torch.testing.assert_close(stored_model.tensors, build_state_dict(1))


@pytest.mark.parametrize(
    ("content", "key_prefix"),
    [
        ({"model": build_state_dict(2, "modelStudent.module.") | build_state_dict(1, "modelTeacher.")}, None),
        ({"student": build_state_dict(2), "teacher": build_state_dict(1)}, None),
        (build_state_dict(1, "modelStudent.") | build_state_dict(2, "modelTeacher."), "modelStudent"),
        pytest.param(build_state_dict(1, "modelStudent.") | build_state_dict(0, "modelTeacher."), None, id="burn_in"),
        pytest.param(build_state_dict(1, "student.") | build_state_dict(2, "teacher.", 3), None, id="distillation"),
        ({"model_ema": build_state_dict(2), "model": build_state_dict(1)}, None),
        ({"model_ema": build_state_dict(2), "model": build_state_dict(1)}, "model"),
    ],
)
def test_select_model_chooses_among_several_models(content, key_prefix, tmp_path, caplog):
    assert select_from_content(content, tmp_path, key_prefix).tensors[SIGNATURE_KEY].tolist() == [1, 1]
    assert ("--key_prefix" in caplog.text) == (key_prefix is None)


@pytest.mark.parametrize("key_prefix", [None, "dusk"])
def test_select_model_lists_the_prefixes_if_ambiguous(key_prefix, tmp_path):
    with pytest.raises(InputError, match=r"'day\.', 'night\.'.* --key_prefix"):
        select_from_content(build_state_dict(1, "day.") | build_state_dict(2, "night."), tmp_path, key_prefix)


def test_select_model_warns_about_tensors_outside_the_prefix(tmp_path, caplog):
    select_from_content(build_state_dict(1, "detector.") | {"dehazer.weight": torch.ones(1)}, tmp_path)
    assert "dropped tensors outside the detector: dehazer.weight" in caplog.text


def write_truncated_file(path):
    torch.save({"w": torch.ones(1000)}, path)
    os.truncate(path, 2000)


def write_named_tensor(name):
    return lambda path: torch.save({name: torch.ones(1)}, path)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text("<html>Quota exceeded</html>"), "not a checkpoint"),
        (write_truncated_file, "truncated"),
        (lambda path: torch.save([1, 2], path), "not a checkpoint"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "state_dict"),
        (lambda path: path.write_bytes(b"\x80\x02}U\x05modelcultralytics.nn.tasks\nDetectionModel\n)\x81s."), "YOLO"),
        (lambda path: path.write_bytes(b"\x80\x02}U\x05modelcmodels.yolo\nModel\n)\x81s."), "YOLO"),
        (write_named_tensor("model.2.cv1.conv.weight"), "YOLO"),
        (write_named_tensor("head.classification_head.cls_logits.weight"), "RetinaNet"),
        (write_named_tensor("rpn_head.rpn_cls.weight"), "MMDetection"),
        (write_named_tensor("rpn.objectness.weight"), "already an hf_sfod model"),
        (write_named_tensor("encoder.weight"), "(encoder.weight) match no supported layout"),
    ],
)
def test_convert_command_reports_an_unsupported_file_in_one_line(write_file, message, tmp_path, capsys):
    write_file(tmp_path / "model.pth")
    with pytest.raises(SystemExit):
        run_command("convert", [str(tmp_path / "model.pth"), "--output_dir", str(tmp_path / "model")])
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {tmp_path / 'model.pth'}: ") and message in line
    assert not (tmp_path / "model").exists()
