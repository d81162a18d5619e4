"""Flags that several commands share."""

import argparse


def count(text: str) -> int:
    """The `type` of a flag that takes zero or more of something."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def add_run(parser: argparse.ArgumentParser) -> None:
    """Adds the argument `run`, which names a checkpoint."""
    parser.add_argument("run", metavar="RUN", help="a run's folder, or RUN@STEP")


def add_format(parser: argparse.ArgumentParser) -> None:
    """Adds `--format`, whose assignments are the fields of a `FileFormat`."""
    parser.add_argument(
        "--format",
        action="append",
        default=[],
        metavar="key=value",
        help="how to read the files, such as kind=text, sample_by=paragraph or encoding=cp1252",
    )
