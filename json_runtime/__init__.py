"""All that a deployment needs: artifacts, runtimes and executors. It never imports the compiler."""

from json_runtime.device import Device, DeviceTensor, NativeDevice, OpaqueDevice
from json_runtime.execute.debug import Trace
from json_runtime.execute.model import Model, load
from json_runtime.execute.state import State
from json_runtime.format.artifact import Artifact
from json_runtime.json_graph import Graph, KernelNode
from json_runtime.module import HostRuntime, Runtime, RuntimeModule
from json_runtime.plugin.discovery import (
    register_device,
    register_runtime,
    unregister_device,
    unregister_runtime,
)
from json_runtime.plugin.json_interpreter import Interpreter, JsonRuntime
from json_runtime.plugin.native_runtime import NativeRuntime

__all__ = [
    "Artifact",
    "Device",
    "DeviceTensor",
    "Graph",
    "HostRuntime",
    "Interpreter",
    "JsonRuntime",
    "KernelNode",
    "Model",
    "NativeDevice",
    "NativeRuntime",
    "OpaqueDevice",
    "Runtime",
    "RuntimeModule",
    "State",
    "Trace",
    "load",
    "register_device",
    "register_runtime",
    "unregister_device",
    "unregister_runtime",
]
