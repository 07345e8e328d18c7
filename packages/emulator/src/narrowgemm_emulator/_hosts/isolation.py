"""Runs a compiler in a child process, which can be timed out and whose diagnostics can be read."""

import os
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

from .._errors import CompileError

Result = TypeVar("Result")
_ERROR = re.compile(r"\berror:", re.IGNORECASE)


def compile_apart(
    name: str, build: Callable[[], Result], seconds: float, discard: Callable[[Result], None] = lambda _: None
) -> Result:
    """Returns `build()`. LLVM can print an error and still produce code, which is then passed to `discard`."""
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, tempfile.TemporaryFile("w+", errors="replace") as log:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            child = os.fork()
        if child == 0:
            try:
                os.dup2(log.fileno(), 2)
                sender.send([build()])
            except Exception:
                sender.send([])
            finally:
                os._exit(0)
        sender.close()
        try:
            if not receiver.poll(seconds):
                raise CompileError(
                    f"compiling {name} took over {seconds} s; if it should, raise Limits.compile_seconds"
                )
            results: list[Result] | None = receiver.recv()
        except EOFError:
            results = None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        log.seek(0)
        diagnostics = log.read()
    if results is None:
        raise CompileError(f"the compiler crashed on {name}:\n{diagnostics}")
    if not results:
        return build()  # it fails in bounded time, and the compiler's own exception and traceback say it best
    if _ERROR.search(diagnostics):
        discard(results[0])
        raise CompileError(f"the compiler reported an error in {name}:\n{diagnostics}")
    sys.stderr.write(diagnostics)
    return results[0]
