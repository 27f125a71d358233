"""Run the code blocks of the README and docs/, and check their links and option names.

A page's `bash` and `python` blocks run in order, in an empty directory with the `INPUTS` that the page references and
does not write. Fence as `sh` only what a test cannot run: installs, make, SLURM and the benchmarks.
"""

import functools
import pickle
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import peers
import pytest
import runs
import synthetic_datasets
import torch
import yaml
from accelerate.commands.launch import launch_command_parser
from accelerate.state import AcceleratorState
from huggingface_hub import constants
from loopback_hub import LoopbackHub
from markdown_it import MarkdownIt

from hf_sfod import FasterRcnnConfig, FasterRcnnForObjectDetection, TrainingOptions
from hf_sfod.cli import run_command
from hf_sfod.conversion.detectron2_config import from_detectron2, to_detectron2
from hf_sfod.conversion.detectron2_layout import LPLD_SETTINGS, Detectron2Layout
from hf_sfod.conversion.msra import MsraLayout
from hf_sfod.conversion.settings import Settings
from hf_sfod.data.scenes import CLASSES, write_scenes
from hf_sfod.methods import METHODS
from hf_sfod.models.faster_rcnn import architectures
from hf_sfod_launcher import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CONFIG_LIMITS = {"image_size": 64, "max_image_size": 96, "roi_samples": 4, "train_proposals": 8, "test_proposals": 4}


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def find_code_blocks(page):
    """Return the runnable blocks, each with the paragraph that precedes it."""
    code_blocks, paragraph = [], ""
    for token in parse_markdown(page):
        if token.type == "inline":
            paragraph = token.content
        elif token.type == "fence" and token.info in ("bash", "python"):
            code_blocks.append((token, paragraph))
            paragraph = ""
    return code_blocks


def write_detectron2_files(directory, _):
    model = FasterRcnnForObjectDetection(from_detectron2(Settings("the papers", [LPLD_SETTINGS]), CLASSES))
    torch.save({"model": Detectron2Layout(model.config).their_tensors(model)}, directory / "model_final.pth")
    (directory / "config.yaml").write_text(yaml.safe_dump(to_detectron2(model.config)))
    blobs = {name: tensor.numpy() for name, tensor in MsraLayout(model.config).their_tensors(model).items()}
    (directory / "R-50.pkl").write_bytes(pickle.dumps(blobs))


def write_torchvision_file(directory, _):
    torch.save(peers.build_torchvision_model().state_dict(), directory / "detector.pth")


def write_archives(directory, _):
    synthetic_datasets.write_archives(
        synthetic_datasets.build_cityscapes() | synthetic_datasets.build_foggy_cityscapes(), directory
    )


def write_data(directory, _):
    write_scenes(directory / "data/night", 4, seed=2, fog=0.3, labeled=False)
    for name in ("day", "night_labeled"):
        write_scenes(directory / "data" / name / "train", 4, seed=0)
        write_scenes(directory / "data" / name / "val", 2, seed=1)
    peers.generate_image(160, 96).save(directory / "street.jpg")


def write_runs(directory, source_model):
    shutil.copytree(source_model, directory / "runs/source")
    images = write_scenes(directory / "images", 4, seed=2, labeled=False)
    runs.adapt(directory / "runs/source", images, directory / "runs/night", save_steps=0)


INPUTS = {
    write_detectron2_files: ["model_final.pth", "config.yaml", "R-50.pkl"],
    write_torchvision_file: ["detector.pth"],
    write_archives: ["leftImg8bit_trainvaltest.zip", "leftImg8bit_trainvaltest_foggy.zip", "gtFine_trainvaltest.zip"],
    write_data: ["data/day", "data/night", "data/night_labeled", "street.jpg"],
    write_runs: ["runs/source", "runs/night"],
}


@pytest.fixture(scope="module")
def copy_inputs(tmp_path_factory, source_model):
    """Return a function that copies inputs into the working directory. Each input is generated once, on first use."""

    @functools.cache
    def generate_inputs(write):
        directory = tmp_path_factory.mktemp("inputs")
        write(directory, source_model)
        return directory

    def copy_named_inputs(names):
        for write, input_names in INPUTS.items():
            for name in names.intersection(input_names):
                source = generate_inputs(write) / name
                (shutil.copytree if source.is_dir() else shutil.copy)(source, name)

    return copy_named_inputs


@pytest.fixture
def limit_run_size(monkeypatch):
    """Limit runs to one step, small images, few regions, a narrow VGG head and no ImageNet weights."""
    with_defaults = TrainingOptions.with_defaults

    def add_config_limits(method):
        def wrapper(config, *arguments, **settings):
            method(config, *arguments, **settings)
            for name, limit in CONFIG_LIMITS.items():
                setattr(config, name, min(getattr(config, name), limit))

        return wrapper

    def apply_one_step_defaults(options, defaults):
        return replace(with_defaults(options, defaults), max_steps=1, save_steps=0)

    for name in ("__post_init__", "set_image_size"):
        monkeypatch.setattr(FasterRcnnConfig, name, add_config_limits(getattr(FasterRcnnConfig, name)))
    monkeypatch.setattr(TrainingOptions, "with_defaults", apply_one_step_defaults)
    monkeypatch.setitem(architectures.ARCHITECTURES["vgg16"], "head_widths", [64, 64])
    monkeypatch.setattr(architectures, "_load_imagenet_weights", lambda model: None)


@pytest.fixture
def isolate_environment(monkeypatch, tmp_path):
    """Use a temporary working directory and a loopback Hub, and reset the method registry and Accelerate afterward."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
    with LoopbackHub() as hub, mock.patch.dict(METHODS):
        hub.patch_client(monkeypatch, tmp_path)
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run_command_line(argv):
    """Run a command line in this process. The options of `accelerate launch` are validated, but nothing is launched."""
    if argv[:2] == ["accelerate", "launch"]:
        launch = launch_command_parser().parse_args(argv[2:])
        argv = [launch.training_script, *launch.training_script_args]
    program, *arguments = argv
    if program == "hf-sfod":
        run_command(arguments[0], arguments[1:])
    elif program.endswith(".py"):
        with mock.patch.object(sys, "argv", argv):
            runpy.run_path(str(ROOT / program) if program.startswith("recipes/") else program, run_name="__main__")
    else:
        pytest.fail(f"run_command_line does not support {program}. Extend it, or fence the block as sh.")


def run_bash(text):
    for line in text.replace("\\\n", " ").splitlines():
        try:
            if argv := shlex.split(line, comments=True):
                run_command_line(argv)
        except SystemExit as exit_request:
            assert not exit_request.code, line


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=get_page_name)
def test_page_code_blocks_run(page, copy_inputs, limit_run_size, isolate_environment):
    code = "\n".join(block.content for block, _ in find_code_blocks(page))
    outputs = set(re.findall(r"--output_dir (\S+)", code))
    copy_inputs(set(re.findall(r"[\w./-]+", code)) - outputs)
    namespace = {"__name__": "__main__"}
    for block, paragraph in find_code_blocks(page):
        if file := re.search(r"Save this as `(.+)`:$", paragraph):
            Path(file[1]).write_text(block.content, encoding="utf-8")
        elif block.info == "bash":
            run_bash(block.content)
        else:  # padded, so that a traceback shows the line number in the page
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)
    for output in outputs:
        assert any(Path(output).iterdir()), output
        if Path(output, "run.json").exists():
            record = runs.read_record(output)
            assert record["skipped_steps"] == 0 and (record["steps"] or record["method"] == "adabn"), output


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    titles = (
        title
        for opening, title in zip(parse_markdown(page), parse_markdown(page)[1:])
        if opening.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-") for title in titles}


def test_relative_links_and_anchors_resolve():
    broken_links = []
    for page in PAGES:
        for child in (child for token in parse_markdown(page) for child in token.children or ()):
            link = child.attrGet("href") or child.attrGet("src")
            if link and not re.match(r"\w+:", link):
                file, _, anchor = link.partition("#")
                target = page.parent / file if file else page
                if not target.exists() or (anchor and anchor not in get_anchors(target)):
                    broken_links.append(f"{get_page_name(page)}: {link}")
    assert not broken_links, "\n".join(broken_links)


def test_documented_options_exist(capsys):
    lines = [*COMMANDS, *(f"adapt --method {method}" for method in METHODS)]
    run_bash("\n".join(f"hf-sfod {line} --help" for line in lines))
    known_options = {"--help", *re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE)}
    for script in ROOT.glob("benchmarks/*.py"):
        known_options.update(re.findall(r'"(--[\w-]+)"', script.read_text(encoding="utf-8")))
    known_options.update(launch_command_parser()._option_string_actions)
    unknown_options = []
    for page in PAGES:
        text = re.sub(r"#SBATCH.*", "", page.read_text(encoding="utf-8"))
        # A page may declare new options, as the fields of a new method.
        declared_options = {f"--{field}" for field in re.findall(r"(\w+): \w+ = hf_sfod\.option\(", text)}
        page_options = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))
        unknown_options += [
            f"{get_page_name(page)}: {option}" for option in sorted(page_options - known_options - declared_options)
        ]
    assert not unknown_options, "\n".join(unknown_options)
