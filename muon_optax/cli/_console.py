"""What the command line shows of the logs. These are settings of the whole process."""

import contextlib
import functools
import io
import logging
import sys
from typing import Any


@functools.cache
def set_up() -> None:
    """Shows the package's log on stderr, above the progress bar if there is one."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Data and samples may hold any character.
        sys.stdout.reconfigure(errors="backslashreplace")
    root = logging.getLogger()
    # Importing the libraries leaves a default handler, which would print every line again.
    root.handlers = [h for h in root.handlers if type(h) is not logging.StreamHandler]
    root.addHandler(_AboveTheBar())
    logging.getLogger("muon_optax").setLevel(logging.INFO)
    _hide_echoes()


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # A command that draws no bar need not have tqdm installed.
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        with contextlib.suppress(OSError):  # A closed pipe or a full disk must not cost a save.
            write(level + record.getMessage(), file=sys.stderr)


def _hide_echoes() -> None:
    """A failed checkpoint write is raised, and reported once.

    But Orbax also logs it from each of its threads, and every operation that it abandons prints a
    traceback on finding its event loop closed.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others
