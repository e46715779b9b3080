"""Hangs that are found at once, and whatever the machine's load: no clock decides a timeout."""

import os
import signal
from functools import partial
from multiprocessing.connection import Connection


def _hang(marker, *_):
    marker.touch()
    signal.pause()


def hanging(monkeypatch, folder):
    """A function for a child process to hang in, and a list of the timeouts that then expire.

    This process's wait for a child expires as soon as that hangs, and at no other time.
    """
    marker, expired, parent, poll = folder / "hung", [], os.getpid(), Connection.poll

    def until_hung(connection, timeout):
        if os.getpid() != parent:
            return poll(connection, timeout)
        while not marker.exists():
            if poll(connection, 0.01):
                return True
        if poll(connection, 0):  # what it said before it hung
            return True
        marker.unlink()
        expired.append(timeout)
        return False

    monkeypatch.setattr(Connection, "poll", until_hung)
    return partial(_hang, marker), expired
