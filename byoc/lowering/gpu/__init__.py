"""Schedules for devices that run blocks of threads, on the fusion and emitter that CPUs use."""

from byoc.lowering.gpu.schedules import DeviceRegion, DeviceStep, lower_for_device, why_sequential

__all__ = ["DeviceRegion", "DeviceStep", "lower_for_device", "why_sequential"]
