"""The life of a host's native thread pool: its memory and its threads, through `fork` too.

The host's library defines `byoc_parallel_for` (see `native`), and:

    void byoc_pool_init(void *state, int64 threads);    the state is zero before this
    void *byoc_worker(void *state);                     the body of each thread
    void byoc_pool_stop(void *state);                   makes the workers return
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

from core_ir.errors import OptionError
from json_runtime.native import ThreadPool
from json_runtime.system.process import after_fork

STATE_BYTES = 384
STATE_BYTES_PER_THREAD = 128

_Init = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_Stop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_libc = ctypes.CDLL(None)
_libc.pthread_create.argtypes = [ctypes.c_void_p] * 4
_libc.pthread_join.argtypes = [ctypes.c_ulong, ctypes.c_void_p]


class WorkerThreads:
    """The threads of a pool. The caller is one of the `threads`, so one fewer is started.

    `address` finds a function in the host's library, which must stay loaded until `close`.
    """

    def __init__(self, threads: int, address: Callable[[str], int]) -> None:
        self._threads, self._address = threads, address
        nbytes = STATE_BYTES + threads * STATE_BYTES_PER_THREAD
        self._memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        state = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.pool = ThreadPool(state, address("byoc_parallel_for"))
        self._started: list[int] = []
        # The finalizer holds the memory, which must outlive the workers.
        stop = _Stop(address("byoc_pool_stop"))
        self.close = weakref.finalize(self, _join, stop, state, self._started, self._memory)
        self._start()
        after_fork(self, WorkerThreads._restart)

    def _restart(self) -> None:
        if self.close.alive:
            self._start()

    def _start(self) -> None:
        state, body = self.pool.state, self._address("byoc_worker")
        self._memory[:] = bytes(len(self._memory))
        self._started.clear()
        _Init(self._address("byoc_pool_init"))(state, self._threads)
        for _ in range(self._threads - 1):
            worker = ctypes.c_ulong()
            if error := _libc.pthread_create(ctypes.byref(worker), None, body, state):
                self.close()
                raise OptionError(f"cannot start {self._threads} threads: {os.strerror(error)}")
            self._started.append(worker.value)


def _join(stop: Callable[[int], None], state: int, workers: list[int], _: mmap.mmap) -> None:
    stop(state)
    for worker in workers:
        _libc.pthread_join(worker, None)
