"""Acting on Ctrl-C and SIGTERM before their exception unwinds anything."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def before_interrupts(action: Callable[[], None]) -> Iterator[None]:
    """Run `action`, then the signal's own handler. A second signal does not wait for the action."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_signal(number: int, frame: FrameType | None) -> None:
        restore()
        # In a thread, because the interrupted frame may be inside the very call that the action makes.
        worker = threading.Thread(target=action, daemon=True)
        worker.start()
        worker.join()
        handlers[number](number, frame)

    for number in handlers:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()
