"""Adapt a detector with LPLD.

    accelerate launch recipes/lpld.py --model_name_or_path SOURCE --dataset_name DATA --output_dir OUT

`--help` lists the options. To change the method, subclass `hf_sfod.LPLD` in a copy of this file (docs/new_method.md).
"""

import hf_sfod
from hf_sfod.cli import console
from hf_sfod.cli.adapt import announce, parse_adaptation

if __name__ == "__main__":
    with console():
        options = parse_adaptation("lpld")
        announce(hf_sfod.adapt(**options))
