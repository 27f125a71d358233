"""The `hf-sfod` entry point. It is outside the package, so that `--help` and `--version` do not import torch."""

import argparse
import importlib.metadata
import sys

COMMANDS = {
    "demo": "train, adapt and evaluate on synthetic scenes",
    "prepare": "convert a benchmark or an export to a dataset that load_dataset opens",
    "convert": "convert a Detectron2 or torchvision checkpoint to a model directory",
    "train": "train a detector on labeled images",
    "adapt": "adapt a detector to unlabeled images",
    "evaluate": "compute a detector's mAP on labeled images",
    "predict": "write a detector's boxes as label files and visualizations",
    "report": "write an HTML page that compares a run's model with its source model",
    "export": "write a model as ONNX, or as a torchvision or Detectron2 checkpoint",
    "push": "upload a model directory to the Hub",
}


def main() -> None:
    command_list = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="hf-sfod",
        usage="hf-sfod COMMAND [options]",
        description=f"Source-free domain adaptive object detection.\n\ncommands:\n{command_list}",
        epilog="`hf-sfod COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-V", "--version", action="store_true", help="print the installed version and exit")
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        parser.print_help()
    elif command in ("-V", "--version"):
        print("hf-sfod", importlib.metadata.version("hf_sfod"))
    elif command in COMMANDS:
        from hf_sfod.cli import run_command

        run_command(command, arguments)
    else:
        parser.exit(2, f"error: there is no command {command!r}. Choose from: {', '.join(COMMANDS)}.\n")


if __name__ == "__main__":
    main()
