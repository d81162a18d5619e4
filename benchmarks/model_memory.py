"""How a step's temporary memory grows with the length of a row and with the vocabulary.

    python -m benchmarks.model_memory [default] [pod-6b] [--set KEY=VALUE ...]

Each figure is one device's, from `muon-optax train --dry-run`: compiled, and not run.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

POD = str(Path(__file__).parents[1] / "train" / "pod-6b.toml")
# The arguments, then `seq_len` and `batch_size` for the shorter rows.
CASES = {"default": ([], 128, 16), "pod-6b": ([POD], 2048, 2048)}


def dry_run(arguments: list[str], seq_len: int, batch_size: int, vocab_size: int) -> list[float]:
    """The MiB of weights, and of temporaries."""
    keys = {"seq_len": seq_len, "batch_size": batch_size, "model.vocab_size": vocab_size}
    flags = [f"--set={key}={value}" for key, value in keys.items()]
    command = [sys.executable, "-m", "muon_optax", "train", *arguments, "--dry-run", *flags]
    report = subprocess.check_output(command, text=True)
    found = (
        re.findall(rf"([\d,.]+) MiB  .*{x}$", report, re.M) for x in ("weights", "temporaries")
    )
    return [float(numbers[0].replace(",", "")) for numbers in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    print("| Config | Temporaries | 4× `seq_len` | 32k to 128k tokens, over the added weights |")
    print("|---|--:|--:|--:|")
    for name in args.cases:
        arguments, seq_len, rows = CASES[name]
        arguments = [*arguments, *(f"--set={setting}" for setting in args.set)]
        weights, base = dry_run(arguments, seq_len, rows, 2**15)
        _, longer = dry_run(arguments, 4 * seq_len, rows // 4, 2**15)
        more_weights, wider = dry_run(arguments, seq_len, rows, 2**17)
        added, more = wider - base, more_weights - weights
        print(
            f"| {name} | {base:,.0f} MiB | {longer / base:.2f}× "
            f"| {added:,.0f} / {more:,.0f} MiB = {added / more:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
