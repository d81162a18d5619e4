"""Retries with capped exponential back-off, which closing an iterator cuts short."""

import dataclasses
import itertools
import logging
import random
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from muon_optax._common.checks import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    check_fields,
)
from muon_optax._common.errors import DataError, OutageError

T = TypeVar("T")

_LONGEST_WAIT = 3600.0

_log = logging.getLogger(__name__)
# A generator of our own, so that an outage does not disturb the user's `random.seed`.
_jitter = random.SystemRandom()


@dataclasses.dataclass(frozen=True)
class RetryPolicy:
    """How long to keep trying when the network fails.

    Attributes:
        max_retries: Failures in a row that are retried. Any progress resets the count.
        initial_delay: Seconds before the first retry. The delay doubles with each failure, and
            is shortened by up to half at random so that hosts do not retry in step.
        max_delay: The cap on that delay. A server's ``Retry-After`` may ask for up to an hour.
        timeout: Seconds of silence that count as a stall. The default is the Hub client's
            ``HF_HUB_DOWNLOAD_TIMEOUT``, which is 10 unless set.
    """

    max_retries: NonNegativeInt = 8
    initial_delay: NonNegativeFloat = 1.0
    max_delay: NonNegativeFloat = 60.0
    timeout: PositiveFloat | None = None

    def __post_init__(self) -> None:
        check_fields(self, DataError)


class TransientError(Exception):
    """A failure that may pass. ``retry_after`` is the wait in seconds that the server asks for."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Stopped(Exception):
    """Unwinds a reader whose iterator was closed."""


def with_retries(
    attempt: Callable[[], T], what: str, policy: RetryPolicy, stop: threading.Event
) -> T:
    """Calls ``attempt`` until it stops raising ``TransientError``, or until ``stop`` is set."""
    delay = min(policy.initial_delay, policy.max_delay)
    for failures in itertools.count(1):
        try:
            return _until_stopped(attempt, stop)
        except TransientError as error:
            if failures > policy.max_retries:
                raise OutageError(
                    f"Could not read {what} in {failures} attempts: {error}. No data was lost: "
                    "try again to carry on, or raise the retry policy's max_retries."
                ) from error
            wait = max(delay * _jitter.uniform(0.5, 1.0), min(error.retry_after, _LONGEST_WAIT))
            _log.warning(
                "Could not read %s: %s. Retry %d of %d in %.1f s.",
                *(what, error, failures, policy.max_retries, wait),
            )
        if stop.wait(wait):
            break
        delay = min(2 * delay, policy.max_delay)
    raise Stopped


def _until_stopped(attempt: Callable[[], T], stop: threading.Event) -> T:
    """Runs ``attempt`` in a daemon thread, so that a stalled request never holds up an exit."""
    result: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            result.set_result(attempt())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="muon-optax-request", daemon=True).start()
    while not futures.wait([result], timeout=0.05).done:
        if stop.is_set():
            raise Stopped
    return result.result()
