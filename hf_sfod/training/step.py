"""One optimizer step: the student, the teacher, the optimizer and their checkpointed state."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from hf_sfod.methods import Losses, Method, Step
from hf_sfod.methods.label_cache import PseudoLabelCache
from hf_sfod.models import Detector
from hf_sfod.training.collate import Batch, MicroBatch
from hf_sfod.training.gradients import GradientBuffer
from hf_sfod.training.metrics import DeviceMetrics, StepResult
from hf_sfod.training.options import TrainingOptions
from hf_sfod.utils.static_shapes import static_shapes

# A compiled step has one graph per size bucket and set of capacities.
MAX_COMPILED_GRAPHS = 64


@torch.no_grad()
def update_ema(teacher: nn.Module, student: nn.Module, ema_decay: float) -> None:
    """teacher ← ema_decay · teacher + (1 − ema_decay) · student. Frozen parameters are already equal."""
    teacher_parameters: list[Tensor] = []
    student_parameters: list[Tensor] = []
    for teacher_parameter, student_parameter in zip(teacher.parameters(), student.parameters(), strict=True):
        if student_parameter.requires_grad:
            teacher_parameters.append(teacher_parameter)
            student_parameters.append(student_parameter)
    torch._foreach_lerp_(teacher_parameters, student_parameters, 1 - ema_decay)


def _build_optimizer(parameter_groups: Iterable[list[nn.Parameter]], options: TrainingOptions) -> torch.optim.Optimizer:
    parameters = [{"params": group} for group in parameter_groups]
    arguments: dict[str, Any] = {"lr": options.learning_rate, "weight_decay": options.weight_decay, "fused": True}
    if options.optim == "adamw":
        return torch.optim.AdamW(parameters, **arguments)
    return torch.optim.SGD(parameters, momentum=options.momentum, **arguments)


def _step_unless(optimizer: Any, is_skipped: Tensor) -> None:
    """Run a fused optimizer's step, which its kernel skips if the scalar `is_skipped` is true."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum") else ():
            # SGD's first step allocates this buffer uninitialized, and would leave it so if skipped.
            if "momentum_buffer" not in optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer.grad_scale, optimizer.found_inf = None, is_skipped.float()
    optimizer.step()


class TrainingStep:
    """Runs a step as `compute_gradients`, then `apply_gradients`. Every process makes every call.

    `compute_gradients` may be interrupted by an exception at any point. `discard_gradients` then restores the state
    after the last completed step.

    Attributes:
        output_model: the network that the run saves, as selected by `Method.result`.
    """

    def __init__(
        self,
        student: Detector,
        method: Method,
        method_modules: nn.Module,
        options: TrainingOptions,
        accelerator: Accelerator,
        is_supervised: bool,
    ) -> None:
        self.student = student.train()
        self.method = method
        self.method_modules = method_modules.train()
        self.options = options
        self.accelerator = accelerator
        all_parameters = [*student.parameters(), *method_modules.parameters()]
        self._broadcast_tensors([*all_parameters, *student.buffers(), *method_modules.buffers()])
        self.teacher = student if is_supervised else copy.deepcopy(student).requires_grad_(False).eval()
        self.output_model = self.teacher if method.result == "teacher" else student

        self.parameters = [parameter for parameter in all_parameters if parameter.requires_grad]
        self.device = self.parameters[0].device
        scales = {parameter: student.get_learning_rate_scale(name) for name, parameter in student.named_parameters()}
        parameters_by_scale = defaultdict(list)
        for parameter in self.parameters:
            parameters_by_scale[scales.get(parameter, 1.0)].append(parameter)
        self.learning_rate_scales = list(parameters_by_scale)  # one per parameter group of the optimizer
        self.optimizer = _build_optimizer(parameters_by_scale.values(), options)
        self.gradients = GradientBuffer(self.parameters)
        self._buffer_snapshots: list[tuple[Tensor, Tensor]] = []
        self.uses_static_shapes = student.supports_static_shapes and (
            self.device.type != "cpu" or options.torch_compile
        )
        self._compute_compiled_losses = None
        if options.torch_compile:
            mode = "reduce-overhead" if self.device.type == "cuda" else None  # with CUDA graphs
            self._compute_compiled_losses = torch.compile(self.compute_losses, dynamic=False, mode=mode)

    def build_step(self, micro_batch: MicroBatch, number: int, epoch: int, capacity_levels: Mapping[str, int]) -> Step:
        assert micro_batch.images.seeds is not None
        return Step(
            self.student,
            self.teacher,
            self.method_modules,
            micro_batch.images.to(self.device),
            [torch.Generator().manual_seed(seed) for seed in micro_batch.images.seeds.tolist()],
            None if micro_batch.ground_truth is None else micro_batch.ground_truth.to(self.device),
            number,
            epoch,
            capacity_levels=dict(capacity_levels),
        )

    def compute_losses(self, step: Step) -> Losses:
        """Return the method's losses, with zeros for the excluded images. `torch_compile` compiles this function."""
        losses = self.method.losses(step)
        for name, loss in losses.items():
            if loss.shape != (len(step.images),):
                raise ValueError(f"the loss {name!r} has shape {tuple(loss.shape)}, but needs one value per image")
        if step.excluded_images is None:
            return losses
        return {name: torch.where(step.excluded_images, 0, loss) for name, loss in losses.items()}

    def compute_gradients(
        self, batch: Batch, number: int, epoch: int, capacity_levels: Mapping[str, int]
    ) -> list[DeviceMetrics]:
        """Run the forward and backward passes of this process. The arguments after `batch` are fields of `Step`."""
        student_buffers = self.student.buffers() if self.student.live_batch_norm else ()
        mutable_buffers = [*student_buffers, *self.method_modules.buffers()]
        self._buffer_snapshots = [(buffer, buffer.clone()) for buffer in mutable_buffers]
        self.gradients.reset()
        metrics = []
        for micro_batch in batch.micro_batches:
            step = self.build_step(micro_batch, number, epoch, capacity_levels)
            with static_shapes(self.uses_static_shapes) as unconverged_nms:
                losses = self._run_forward_pass(step)
            loss = torch.stack(list(losses.values())).sum()
            metrics.append(DeviceMetrics.from_step(step, losses, unconverged_nms))
            self.gradients.loss += loss.detach()
            self.gradients.image_count += len(step.images)
            self._scale_loss(loss / batch.global_size).backward()
        return metrics

    def _run_forward_pass(self, step: Step) -> Losses:
        with self.accelerator.autocast():
            step.fixed_labels = self.method.get_fixed_labels(step)
            # A partial batch is too rare to be worth a graph.
            if self._compute_compiled_losses is None or len(step.images) < self.options.per_device_train_batch_size:
                return self.compute_losses(step)
            torch.compiler.cudagraph_mark_step_begin()
            with torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_GRAPHS):
                return self._compute_compiled_losses(step)

    def _scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self.accelerator.scaler is None else self.accelerator.scaler.scale(loss)

    def apply_gradients(self, metrics: list[DeviceMetrics], learning_rate: float) -> StepResult:
        """Update the student, without reading any value on the host.

        All processes skip the update if a loss or gradient is not finite on any of them, or none has an image.
        """
        gradients, scaler = self.gradients, self.accelerator.scaler
        if self.accelerator.num_processes > 1:
            gradients.sum_over_processes()
        if scaler is not None:
            scaler.scale(gradients.loss)  # initializes the scale on a process that has had no image
            scaler.unscale_(self.optimizer)
            scaler.update()
        gradient_norm = gradients.clip_norm(self.options.max_grad_norm)
        is_skipped = (~(gradients.loss + gradient_norm).isfinite() | (gradients.image_count == 0))[0]

        for group, scale in zip(self.optimizer.param_groups, self.learning_rate_scales, strict=True):
            group["lr"] = learning_rate * scale
        _step_unless(self.optimizer, is_skipped)
        for buffer, snapshot in self._buffer_snapshots:
            buffer.copy_(torch.where(is_skipped, snapshot, buffer))
        self._buffer_snapshots = []
        self._broadcast_tensors(self.method_modules.buffers())
        gradients.release()
        return StepResult(metrics, is_skipped)

    def discard_gradients(self) -> None:
        """Undo a complete or partial `compute_gradients`, including its updates of BatchNorm statistics."""
        for buffer, snapshot in self._buffer_snapshots:
            buffer.copy_(snapshot)
        self._buffer_snapshots = []
        self.gradients.release()

    def update_teacher(self, ema_decay: float) -> None:
        update_ema(self.teacher, self.student, ema_decay)

    def synchronize_processes(self) -> None:
        """Copy the BatchNorm statistics of rank 0, which saves the model, and share the cached pseudo-labels."""
        if self.student.live_batch_norm:
            self._broadcast_tensors(self.student.buffers())
        for module in self.method_modules.modules():
            if isinstance(module, PseudoLabelCache) and self.accelerator.num_processes > 1:
                module.share_entries(self.device)

    def _broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Copy `tensors` from rank 0 to every process."""
        if self.accelerator.num_processes > 1:
            for tensor in tensors:
                values = tensor.detach().contiguous()
                torch.distributed.broadcast(values, 0)
                tensor.detach().copy_(values)

    def _get_stateful_components(self) -> dict[str, Any]:
        other_network = self.student if self.output_model is self.teacher else self.teacher
        components = {
            "other_network": None if other_network is self.output_model else other_network,
            "method_modules": self.method_modules,
            "optimizer": self.optimizer,
            "scaler": self.accelerator.scaler,
        }
        return {name: component for name, component in components.items() if component is not None}

    def state_dict(self) -> dict[str, Any]:
        """Return all state except `output_model`, which a checkpoint stores as a model directory."""
        return {name: component.state_dict() for name, component in self._get_stateful_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, component in self._get_stateful_components().items():
            component.load_state_dict(state[name])
