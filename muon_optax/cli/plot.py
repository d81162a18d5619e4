"""Draw the curves of one or more runs."""

import argparse
import logging

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder")
    add("--metric", default="loss", help="a key of metrics.jsonl; default: loss")
    add("--out", default="plot.png", metavar="FILE", help="default: plot.png")


def run(args: argparse.Namespace) -> None:
    from muon_optax.train.reporting.plot import plot_runs

    plot_runs({run: run for run in args.runs}, args.out, args.metric)
    logger.info("wrote %s", args.out)
