"""The command line. Each command is a module whose `main(argv)` parses options and calls one library function."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from hf_sfod.errors import InputError
from hf_sfod.utils.distributed import distribute_inference


@contextmanager
def console() -> Iterator[None]:
    """Print the library's log messages, and exit on an `InputError` or `OSError` with one line and no traceback."""
    logger = logging.getLogger("hf_sfod")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (InputError, OSError) as error:
        # One write, so that the lines of several processes do not interleave.
        sys.stderr.write(f"error: {' '.join(str(error).splitlines())}\n")
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)


def run_command(command: str, argv: list[str]) -> None:
    with console(), distribute_inference():
        importlib.import_module(f"hf_sfod.cli.{command}").main(argv)
