"""Suites for broken versions of the device in the manual, which is `card` beside this file."""

import os
import signal

import numpy as np
from card import Card, CardBackend, CardRuntime, Vault, VaultRuntime

import byoc
from byoc.testing import BackendSuite
from json_runtime import register_device


class UploadsLate(Card):
    queue = ()

    def upload(self, address, source):
        self.queue += ((address, source),)

    def download(self, target, address):
        for queued in self.queue:
            super().upload(*queued)
        super().download(target, address)


class GivesOutMemoryTwice(Card):
    def allocate(self, nbytes):
        self.top = 64
        return super().allocate(nbytes)


class ClaimsAnAlignment(Card):
    alignment = 128


class IsBusyUntilADownload(Card):
    def open(self):
        if getattr(self, "is_busy", False):
            raise RuntimeError("still busy")
        self.is_busy = True

    def download(self, target, address):
        self.is_busy = False
        super().download(target, address)


class WritesOnlyWhereAligned(Vault):
    def write(self, buffer, offset, source):
        assert offset % self.alignment == 0
        super().write(buffer, offset, source)


class OpensAgain(CardRuntime):
    def product(self, buffers, dims):
        self.device.open()
        super().product(buffers, dims)


class PassesAHostPointer(CardRuntime):
    def load(self, module, constants):
        table = np.zeros(4)
        self.device.upload(table.ctypes.data, table)


class NeverFreesItsTable(CardRuntime):
    def load(self, module, constants):
        self.device.allocate(48)
        return super().load(module, constants)


class FreesOnlyAtTheEnd(CardRuntime):
    scratch = ()

    def product(self, buffers, dims):
        self.scratch += (self.device.allocate(16),)
        super().product(buffers, dims)

    def close(self):
        for address in self.scratch:
            self.device.free(address)


class LeaksWhenACopyFails(CardRuntime):
    def product(self, buffers, dims):
        scratch = self.device.allocate(32)
        self.device.upload(scratch, np.zeros(4))
        super().product(buffers, dims)
        self.device.free(scratch)


class KeepsItsFirstSizes(CardRuntime):
    def product(self, buffers, dims):
        x, w, y = (self.device.view(tensor.address, tensor) for tensor in buffers)
        rows = slice(vars(self).setdefault("rows", len(x)))
        y[rows] = np.matmul(x, w)[rows] if y.ndim > 1 else x @ w


class CrashesOnWideWeights(CardRuntime):
    def product(self, buffers, dims):
        if buffers[1].shape[1] > 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        super().product(buffers, dims)


class AddsOneInAChild(CardRuntime):
    def product(self, buffers, dims):
        super().product(buffers, dims)
        self.device.view(buffers[2].address, buffers[2])[...] += 1


def add_suite(name, device=Card, runtime=CardRuntime):
    byoc.register(type(name, (CardBackend,), {"name": name, "device": name}), {name: runtime})
    register_device(name, device)
    is_isolated = runtime in (CrashesOnWideWeights, AddsOneInAChild)
    settings = {"target": name, "cases_per_rule": 6, "isolated": is_isolated}
    globals()[f"Test{name}"] = type(f"Test{name}", (BackendSuite,), settings)


add_suite("SoundCard")
add_suite("SoundVault", WritesOnlyWhereAligned, VaultRuntime)
for device in Card.__subclasses__():
    add_suite(device.__name__, device=device)
for runtime in CardRuntime.__subclasses__():
    add_suite(runtime.__name__, runtime=runtime)
