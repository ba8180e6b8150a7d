"""How a process ends when it is told to, or when its parent has gone."""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

TERMINATED = 128 + signal.SIGTERM
GRACE = 5.0  # seconds for native code to return, after SIGTERM
_PR_SET_PDEATHSIG = 1


@contextmanager
def terminating_as_interrupt() -> Iterator[threading.Event]:
    """SIGTERM, with which CI cancels a job, acts as Ctrl-C does, and sets the event. A second one kills."""
    terminated, pid = threading.Event(), os.getpid()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # a forked child, which has nothing to save
            signal.raise_signal(signal.SIGTERM)
        terminated.set()
        for child in psutil.Process().children():  # Ctrl-C reaches the workers too
            with suppress(psutil.Error, ValueError):
                child.send_signal(signal.SIGINT)
        raise KeyboardInterrupt

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
            undo.enter_context(_ending_anyway(terminated))
        yield terminated


@contextmanager
def _ending_anyway(handled: threading.Event) -> Iterator[None]:
    """Python runs a handler only between its own steps, so a kernel that hangs would outlast SIGTERM."""
    reader, writer = socket.socketpair()

    def watch() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGTERM and not handled.wait(GRACE):
                    os._exit(TERMINATED)

    with writer:
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        if hasattr(os, "register_at_fork"):  # or a child's signal would pass for ours
            os.register_at_fork(after_in_child=lambda: writer.fileno() >= 0 and signal.set_wakeup_fd(-1))
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)


def end_with_parent() -> None:
    """For a child of multiprocessing. One that hangs would never notice that its pipe has closed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    if sys.platform == "linux":  # this also ends native code that holds Python's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    else:
        threading.Thread(target=wait, daemon=True).start()
