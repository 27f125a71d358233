"""SIGINT and SIGTERM handling, so that an interrupted run saves its last completed step.

`accelerate launch` sends SIGKILL 5 seconds after the signal to a single process, and after 30 seconds to several. A
step or an evaluation can take longer than that, so they are not waited for where that can be avoided.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NoReturn

from torch import nn


class RunInterrupted(BaseException):
    """Unwinds an interrupted operation. Like `KeyboardInterrupt`, it passes through `except Exception`."""


class SignalMonitor:
    """Records SIGINT and SIGTERM instead of exiting. Launchers forward signals, so repeated ones are ignored.

    Attributes:
        signal_number: the first signal received, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._callback: Callable[[], object] | None = None

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # other threads cannot set handlers
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(number, self._handle_signal)
                    stack.callback(signal.signal, number, previous_handler)
            yield

    @contextmanager
    def call_on_signal(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` once: on entry if a signal is pending, or else from the handler during the block."""
        try:
            self._callback = callback
            if self.signal_number:
                self._run_callback()
            yield
        finally:
            self._callback = None

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self.signal_number = self.signal_number or number
        self._run_callback()

    def _run_callback(self) -> None:
        callback, self._callback = self._callback, None
        if callback is not None:
            callback()


def raise_interrupted() -> NoReturn:
    raise RunInterrupted


def build_exit_exception(signal_number: int) -> BaseException:
    """Return the exception that gives the conventional exit status for `signal_number`."""
    return KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)


@contextmanager
def poll_signals_during_backward(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Add empty hooks, because signal handlers run only in Python code, and a backward pass is one C++ call."""
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(lambda _: None))
        yield
