"""Makes SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that it removes partial files."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

CLEANUP_SECONDS = 60  # enough to delete most of a converted model


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Turns either signal into `SystemExit`, unless it is ignored, as under nohup."""
    numbers = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]

    def leave(number: int, _: object) -> None:
        for handled in numbers:  # a closing terminal signals twice, which would stop the cleanup
            signal.signal(handled, signal.SIG_IGN)
        signal.alarm(CLEANUP_SECONDS)  # which kills the process, whatever it is waiting for
        raise SystemExit(128 + number)

    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
