"""Tunes AdamW and two Muons, and reports the steps and CPU time to AdamW's held-out loss.

    python -m benchmarks.sweep [--log FILE] [--large --corpus FOLDER] [--time] [--plot FILE]

Finished runs are kept in the log, so the same command goes on from where it stopped. The runs of
docs/fewer-steps.md are in benchmarks/sweep/published.jsonl: as the log, it gives their tables.
"""

import argparse
from pathlib import Path

from benchmarks.sweep import protocol, report, tasks
from benchmarks.sweep.contenders import fast
from benchmarks.sweep.runs import Log


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log", type=Path, default=Path("runs/sweep.jsonl"), metavar="FILE")
    parser.add_argument("--large", action="store_true", help="confirm on the large model")
    parser.add_argument("--corpus", type=Path, metavar="FOLDER", help="the large model's text")
    parser.add_argument("--time", action="store_true", help="time the default model's steps")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args(arguments)
    args.log.parent.mkdir(parents=True, exist_ok=True)
    log = Log(
        args.log,
        {
            "proxy": tasks.proxy,
            "default": tasks.default,
            "large": lambda: tasks.large(args.corpus, args.log.with_suffix(".tokenizer.json")),
        },
    )

    contenders = {
        protocol.ADAMW: protocol.tuned_adamw(log),
        protocol.OPTAX: protocol.tuned_optax(log),
        protocol.POLAR: protocol.tuned_optax(log)._replace(optimizer="optax_polar"),
        protocol.FAST: fast(protocol.SHORT),
    }
    changes, curves = protocol.rules(log), protocol.on_the_default_model(log)
    print(*(f"{name}: {s.changed()}" for name, s in contenders.items()), sep="\n")
    for title, rows in {
        "Changes to the tuned Muon, and what each adds to the proxy's loss": changes,
        "With only a rate tuned, the loss less AdamW's after as many steps": protocol.untuned(log),
    }.items():
        print(f"\n{title}, by seed:")
        for name, differences in rows.items():
            print(f"  {name}:", ", ".join(f"{x:+.3f}" for x in differences))
    seconds = log.trainer("default").seconds_a_step(contenders) if args.time else None
    print(f"\nThe default model\n\n{report.table(curves, seconds)}")
    panels = {"0.9 M parameters, bytes of Python": curves}
    if args.large:
        curves = panels["4.5 M parameters, BPE of English"] = protocol.on_the_large_model(log)
        print(f"\nThe large model\n\n{report.table(curves)}")
    if args.plot:
        report.plot(panels).savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
