"""Calling a function in another process, so that a crash or a hang is only an exception."""

import contextlib
import faulthandler
import os
import resource
import signal
import subprocess
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

from byoc.support import progress

Request = TypeVar("Request")
Answer = TypeVar("Answer")

Tell: TypeAlias = Callable[[object], None]
"""How the function shows that it is alive. The caller finds the last value in `Child.news`."""

LONGEST_WAIT = 1e6
"""In seconds. The system's timers overflow not far beyond."""
_GRACE_SECONDS = 60
_START = (
    "import sys; sys.path[:] = sys.argv[2:]\n"
    "from byoc.support.isolation import serve_spawned; serve_spawned(int(sys.argv[1]))"
)


class CrashError(Exception):
    """The child ended without an answer. The message says how."""


class Child(ABC, Generic[Request, Answer]):
    """A process that runs a function. The first call starts it, and again after it has ended."""

    _START_SECONDS = 0

    def __init__(self, function: Callable[[Request, Tell], Answer]) -> None:
        self.news: object = None
        self._function = function
        self._connection: Connection | None = None

    def call(self, request: Request, timeout: float = LONGEST_WAIT) -> Answer:
        """Run the function. Raises `CrashError`, or `TimeoutError` if it is silent that long."""
        self.news, timeout = None, min(timeout, LONGEST_WAIT)
        try:
            connection = self._send(request, timeout)
            wait = timeout + self._START_SECONDS
            while connection.poll(wait):
                is_answer, message = connection.recv()
                if is_answer:
                    return cast(Answer, message)
                self.news, wait = message, timeout
            raise TimeoutError
        except (EOFError, ConnectionError):
            status = self.stop()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise CrashError(how) from None
        except BaseException:
            self.stop()
            raise

    def stop(self) -> int:
        """Kill the process, and return its exit status, or a signal's number negated."""
        if (connection := self._connection) is None:
            return 0
        self._connection = None
        with connection:
            return self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _send(self, request: Request, timeout: float) -> Connection:
        if self._connection is not None:
            self._connection.send((request, timeout))
            return self._connection
        ours, theirs = Pipe()
        with theirs:
            unsent = self._start(ours, theirs, (request, timeout))
        self._connection = ours
        for message in unsent:
            ours.send(message)
        return ours

    @abstractmethod
    def _start(self, ours: Connection, theirs: Connection, call: tuple[Any, float]) -> list[object]:
        """Start the process, and return what it must still be sent."""

    @abstractmethod
    def _kill(self) -> int: ...


class Forked(Child[Request, Answer]):
    """A forked child: it starts at once, and has even the backends that do not pickle.

    It inherits the request that it is forked for. Later ones are pickled, as answers are.
    """

    def _start(self, ours: Connection, theirs: Connection, call: tuple[Any, float]) -> list[object]:
        _flush()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                ours.close()
                _serve(theirs, self._function, call, idle_seconds=None)
            finally:
                os._exit(1)
        return []

    def _kill(self) -> int:
        os.kill(self._pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


class Spawned(Child[Request, Answer]):
    """A fresh interpreter, with none of the state or the threads of this one's libraries.

    Unlike those of `multiprocessing`, it does not run the caller's script again. It imports the
    function by its name. After `idle_seconds` it ends, and the next call raises `CrashError`.
    """

    _START_SECONDS = 120

    def __init__(
        self, function: Callable[[Request, Tell], Answer], idle_seconds: float | None = None
    ) -> None:
        super().__init__(function)
        self._idle_seconds = idle_seconds

    def _start(self, ours: Connection, theirs: Connection, call: tuple[Any, float]) -> list[object]:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        return [(self._function, call, self._idle_seconds)]

    def _kill(self) -> int:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        return self._process.wait()


def serve_spawned(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        _serve(connection, *connection.recv())


def _serve(
    connection: Connection,
    function: Callable[[Any, Tell], object],
    call: tuple[Any, float],
    idle_seconds: float | None,
) -> None:
    """Answer requests in the child, until the parent leaves or it has been idle too long."""
    request, timeout = call

    def wind_up() -> None:
        signal.alarm(int(2 * timeout) + _GRACE_SECONDS)  # ends a hang that outlives the parent

    def tell(news: object) -> None:
        wind_up()
        connection.send((False, news))

    # Narrowing a crash down repeats it many times over.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        # The thread that draws the parent's progress may have held a lock at a fork.
        with progress.listening(lambda *_: None):
            while True:
                wind_up()
                answer = function(request, tell)
                signal.alarm(0)
                _flush()
                connection.send((True, answer))
                if not connection.poll(idle_seconds):
                    return
                request, timeout = connection.recv()
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
