"""Support `trust_remote_code=True` without `import hf_sfod`, through a one-line module in the model directory."""

from pathlib import Path
from typing import Any

MODULE = "modeling_hf_sfod"
AUTO_MAP = {
    "AutoConfig": f"{MODULE}.FasterRcnnConfig",
    "AutoModelForObjectDetection": f"{MODULE}.FasterRcnnForObjectDetection",
}


def write_module(directory: str | Path) -> None:
    """Write the module that `AUTO_MAP` names. It only imports the classes of the installed package."""
    source = "from hf_sfod import FasterRcnnConfig, FasterRcnnForObjectDetection, FasterRcnnImageProcessor\n"
    Path(directory, f"{MODULE}.py").write_text(source, encoding="utf-8")


class InstalledCode:
    """A mixin that stops `save_pretrained` from copying the source files of the class."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing. The inherited method, which `trust_remote_code` calls, enables that copy."""
