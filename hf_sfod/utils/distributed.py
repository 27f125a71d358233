"""Process groups, device selection, thread counts and prefetching."""

import ctypes
import logging
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import (
    AutocastKwargs,
    InitProcessGroupKwargs,
    broadcast_object_list,
    gather_object,
    parse_flag_from_env,
)

from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

# The other processes wait while the main process validates a large dataset or uploads a model.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt parameters, from glibc's malloc.h
_is_inference_distributed = ContextVar("is_inference_distributed", default=False)


@dataclass(frozen=True)
class InferenceContext:
    """The device of an inference call and the processes that take part in it. Names follow `Accelerator`'s."""

    device: torch.device
    process_index: int = 0
    num_processes: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0


type ProcessContext = Accelerator | InferenceContext


def count_cores_per_process() -> int:
    allowed_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count = min(allowed_count, psutil.cpu_count(logical=False) or allowed_count)
    return max(core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def configure_allocator() -> None:
    """Stop glibc from unmapping each large tensor when it is freed, which causes page faults on every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _configure_process(device: torch.device, num_threads: int | None = None) -> None:
    """Set the process-wide thread count and allocator options."""
    # `accelerate launch` sets OMP_NUM_THREADS=1 by default.
    has_launcher_default = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if num_threads or has_launcher_default:
        torch.set_num_threads(num_threads or count_cores_per_process())
    if device.type == "cpu":
        configure_allocator()


def _is_multi_cpu_launch() -> bool:
    """Whether Accelerate needs `cpu=True` to create a process group. Without it, each process would be rank 0."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.accelerator.is_available()


def start_accelerator(mixed_precision: str | None = None, num_threads: int | None = None) -> Accelerator:
    """Create the `Accelerator` of a training run. This sets global state; inference uses `get_inference_context`.

    Args:
        mixed_precision: "bf16", "fp16" or "no". By default, the setting of `accelerate launch`.
        num_threads: PyTorch's intra-op thread count.
    """
    precision = mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if AcceleratorState._shared_state.get("_mixed_precision", precision) != precision:
        AcceleratorState._reset_state()  # Accelerate rejects a second precision in one process.
    accelerator = Accelerator(
        mixed_precision=precision,
        cpu=_is_multi_cpu_launch(),
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=None, timeout=COLLECTIVE_TIMEOUT),
            # The RPN's weights are first used under no_grad, and a cached cast would then receive no gradient.
            AutocastKwargs(cache_enabled=False),
        ],
    )
    _configure_process(accelerator.device, num_threads)
    if accelerator.device.type == "cpu" and precision == "fp16":
        logger.warning("Accelerate does not support fp16 on a CPU, so this run uses float32. --bf16 is supported.")
    return accelerator


@contextmanager
def distribute_inference() -> Iterator[None]:
    """Within this block, `evaluate`, `predict` and `report` shard their images over the launched processes.

    Every process must then make the same calls. The `hf-sfod` commands run within this block.
    """
    token = _is_inference_distributed.set(True)
    try:
        yield
    finally:
        _is_inference_distributed.reset(token)


def is_global_main_process() -> bool:
    """Whether this is rank 0 of the launched processes, or the only process. Only that process writes files."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return int(os.environ.get("RANK", 0)) <= 0


def _get_default_device() -> torch.device:
    """Return the device of the caller's `Accelerator` if there is one, else this process's GPU, else the CPU."""
    if (device := PartialState._shared_state.get("device")) is not None:
        return device
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", -1))
    return device if local_rank < 0 else torch.device(device.type, local_rank % torch.accelerator.device_count())


def _parse_device(name: str | torch.device) -> torch.device:
    available_names = ["cpu"]
    if accelerator_device := torch.accelerator.current_accelerator(check_available=True):
        available_names.append(accelerator_device.type)
        available_names += [f"{accelerator_device.type}:{index}" for index in range(torch.accelerator.device_count())]
    name = str(name).lower()
    if name not in available_names:
        raise InputError(f"--device {name} is not available. Choose from: {', '.join(available_names)}.")
    return torch.device(name)


def get_inference_context(device: str | torch.device | None = None) -> InferenceContext:
    """Return the device and the processes for an inference call.

    Outside `distribute_inference` the call is local: it uses no collective operation and sets no global state, so it
    is safe in any subset of the processes of the caller's training loop.

    Args:
        device: such as "cpu" or "cuda:1". By default this process's GPU, or the CPU if there is none.
    """
    requested_device = None if device is None else _parse_device(device)
    if not _is_inference_distributed.get():
        return InferenceContext(requested_device or _get_default_device())
    use_cpu = _is_multi_cpu_launch() or parse_flag_from_env("ACCELERATE_USE_CPU")
    state = PartialState(cpu=use_cpu, timeout=COLLECTIVE_TIMEOUT)
    context = InferenceContext(requested_device or state.device, state.process_index, state.num_processes)
    _configure_process(context.device)
    return context


def gather_items[Item](context: ProcessContext, items: list[Item]) -> list[Item]:
    """Return the concatenation of every process's `items`, in rank order."""
    return gather_object(items) if context.num_processes > 1 else items


def run_on_main_process[Result](context: ProcessContext, function: Callable[[], Result]) -> Result:
    """Call `function` on the main process, and broadcast its result or its `InputError` or `OSError`."""
    if context.num_processes == 1:
        return function()
    payload: list[Any] = [None, None]
    if context.is_main_process:
        try:
            payload[0] = function()
        except (InputError, OSError) as error:
            payload[1] = error
    result, exception = broadcast_object_list(payload)
    if exception is not None:
        raise exception
    return result


def get_default_worker_count(device: torch.device) -> int:
    """Return the number of image-loading workers. On a CPU they compete with the model for cores."""
    return count_cores_per_process() // 8 if device.type == "cpu" else min(count_cores_per_process(), 16)


def prefetch[Item, Result](
    load: Callable[[Item], Result], items: Iterable[Item], workers: int, min_ahead: int = 0
) -> Iterator[Result]:
    """Yield `map(load, items)`, computed by `workers` threads at least `min_ahead` items ahead."""
    if not workers:
        yield from map(load, items)
        return
    with ThreadPoolExecutor(workers) as executor:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(executor.submit(load, item))
            if len(futures) > max(workers, min_ahead):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
