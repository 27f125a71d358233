"""Complete training steps outside a run, on any device."""

import torch
from accelerate import Accelerator
from model_factories import make_images

from hf_sfod.methods import METHODS, Supervised
from hf_sfod.structures import Targets
from hf_sfod.training.collate import Batch, Example, collate_examples
from hf_sfod.training.options import TrainingOptions
from hf_sfod.training.step import TrainingStep

METHOD_NAMES = ["supervised", "mean_teacher", "lpld", "lpu", "auto"]


def build_training_step(name, model, accelerator=None, **options):
    method = Supervised() if name == "supervised" else METHODS[name]()
    if name != "supervised":
        model.freeze_batch_norm()
    options = TrainingOptions(**options).with_defaults(method.schedule(model.config, 100))
    modules = method.build_modules(model).to(model.device)
    return TrainingStep(model, method, modules, options, accelerator or Accelerator(cpu=True), name == "supervised")


def make_batch(batch_size, seed=0, is_labeled=False, size=(64, 96)):
    examples = []
    for index, pixels in enumerate(make_images(*[size] * batch_size, seed=seed)):
        boxes = torch.tensor([[4.0, 6, 30, 40], [40, 10, 80, 50]])[: index % 3]
        targets = Targets(boxes, torch.arange(len(boxes)), ignore_mask=torch.zeros(len(boxes), dtype=torch.bool))
        examples.append(Example(pixels, 100 * seed + index, index, targets if is_labeled else None))
    return Batch(batch_size, False, [collate_examples(examples)])


def run_step(training_step, batch, number=0):
    """Run the augmentation, both networks, the backward pass, the optimizer and the EMA update."""
    result = training_step.apply_gradients(training_step.compute_gradients(batch, number, 0, {}), 1e-5)
    if training_step.teacher is not training_step.student:
        training_step.update_teacher(0.99)
    return result
