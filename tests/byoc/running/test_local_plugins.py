"""Which child a backend with a device is run in."""

import logging
import threading

from byoc.registry import backend_class
from byoc.running.local_plugins import LocalPlugins
from json_runtime.plugin.discovery import DEVICES
from support.recording_device import recording


def test_a_plugin_that_does_not_pickle_gets_a_fork_and_is_told_so(caplog):
    with recording("npu"):
        backends = {"npu": backend_class("npu")()}
        assert LocalPlugins.for_devices(backends) is not None
        DEVICES.find("npu", None).lock = threading.Lock()
        with caplog.at_level(logging.WARNING, "byoc"):
            assert LocalPlugins.for_devices(backends) is None
    assert "using a forked process" in caplog.text
    assert "cannot send the class Recorded" in caplog.text
