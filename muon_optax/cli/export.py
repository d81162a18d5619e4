"""Write a run's model and tokenizer as a Hugging Face folder."""

import argparse
import logging

from muon_optax.cli._flags import add_run

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser)
    add("folder", metavar="DIR", help="a new local folder")


def run(args: argparse.Namespace) -> None:
    from muon_optax.train.inference import export_run

    export_run(args.run, args.folder)
    logger.info("wrote %s", args.folder)
