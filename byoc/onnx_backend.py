"""ONNX's standard `Backend` interface. Pass this module wherever a backend is expected."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.backend.base
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from byoc.driver import configure, partition_and_build
from byoc.frontend import import_onnx
from byoc.frontend.protos import (
    ELEMENT_TYPES,
    IR_VERSION,
    ONNX_DOMAIN,
    domain_of,
    opset_imports,
    value_info,
)
from byoc.support import arguments
from core_ir.errors import InputError, OptionError, UnsupportedError
from core_ir.types import Array, TensorType
from json_runtime import Model, load

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_MOST_FIXED_ELEMENTS = 64


class BackendRep(onnx.backend.base.BackendRep):
    """A prepared model.

    A build needs some operands to be constants, such as Unsqueeze's axes. Where those are inputs,
    the first run builds the model with their values, and so does each run that changes them.
    """

    def __init__(self, model: ModelProto, options: Mapping[str, Any]) -> None:
        self._model = ModelProto()
        self._model.CopyFrom(model)
        self._options: dict[str, Any] = {"fallback": None, **options}
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        self._names = [value.name for value in inputs]
        self._outputs = onnx.backend.base.namedtupledict(
            "Outputs", [value.name for value in model.graph.output]
        )
        self._small = [value.name for value in inputs if _is_short_vector(value)]
        self._built: tuple[dict[str, Array], Model] | None = None
        """The values of the inputs that are fixed, and the model that has them as constants."""
        try:
            self._built = {}, self._build({})
        except UnsupportedError:
            if not self._small:
                raise

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """Run on a dict, a list in the graph's order, or one array. The result is indexed by
        position or by name."""
        if kwargs:
            raise OptionError(f"a run takes no options, but got {', '.join(kwargs)}")
        feeds = self._by_name(inputs)
        fixed, model = self._built = self._built_for(feeds)
        outputs = model.run({name: x for name, x in feeds.items() if name not in fixed})
        return self._outputs(*outputs)

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(arrays) != len(self._names):
            raise InputError(f"the model takes the inputs {self._names}, but got {len(arrays)}")
        return dict(zip(self._names, arrays, strict=True))

    def _built_for(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Array], Model]:
        """Get the model for these feeds, rebuilt with as few small inputs fixed as it needs."""
        built = self._built
        if built and all(np.array_equal(feeds.get(name, ()), x) for name, x in built[0].items()):
            return built
        fixed = {name: self._checked_input(name, feeds) for name in self._small}
        for name in self._small:
            fewer = {other: x for other, x in fixed.items() if other != name}
            if _has_only_defined_ops(_with_constants(self._model, fewer)):
                fixed = fewer
        return fixed, self._build(fixed)

    def _checked_input(self, name: str, feeds: Mapping[str, Any]) -> Array:
        declared = next(v.type.tensor_type for v in self._model.graph.input if v.name == name)
        dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
        shape = tuple(dim.dim_value for dim in declared.shape.dim)
        array = np.array(feeds.get(name))
        if (array.dtype, array.shape) != (dtype, shape):
            raise InputError(f"the input {name!r} must be an array of {dtype}{list(shape)}")
        return array

    def _build(self, fixed: Mapping[str, Array]) -> Model:
        return load(partition_and_build(_with_constants(self._model, fixed), **self._options))


def _is_short_vector(value: ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
    is_vector = tensor.HasField("shape") and len(sizes) <= 1
    is_short = all(0 <= size <= _MOST_FIXED_ELEMENTS for size in sizes)
    return is_vector and is_short and tensor.elem_type in ELEMENT_TYPES.values()


def _with_constants(model: ModelProto, constants: Mapping[str, Array]) -> ModelProto:
    if not constants:
        return model
    fixed = ModelProto()
    fixed.CopyFrom(model)
    fixed.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    del fixed.graph.input[:]
    fixed.graph.input.extend(value for value in model.graph.input if value.name not in constants)
    return fixed


def _has_only_defined_ops(model: ModelProto) -> bool:
    try:
        return not any(node.foreign for node in import_onnx(model).main.all_nodes)
    except UnsupportedError:
        return False


class Backend(onnx.backend.base.Backend):
    """ONNX's `Backend`, with the options of `partition_and_build` but no fallback by default."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Accept only the CPU, where inputs and outputs are. An accelerator is a target."""
        return isinstance(device, str) and device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Check the device alone, so that `prepare` can say why it refuses a model."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise OptionError(f"the device must be 'CPU', not {device!r}: use targets= for others")
        configure(**options)  # a model may not be built before its first run
        return BackendRep(
            arguments.of_type("the model", model, ModelProto, "a ModelProto"), options
        )

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Array, ...]:
        """Run one node, on an array for each input that it names. `opset_version` defaults to
        the newest."""
        arguments.of_type("the node", node, NodeProto, "a NodeProto")
        if not isinstance(inputs, list | tuple):
            raise InputError(f"inputs must be a list of arrays, not {type(inputs).__name__}")
        names = list(filter(None, node.input))
        if len(inputs) != len(names):
            raise InputError(f"the node takes the inputs {names}, but got {len(inputs)}")
        feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        for output, (dtype, shape) in zip(outputs, outputs_info or (), strict=False):
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            output.type.CopyFrom(helper.make_tensor_type_proto(code, shape))
        declared = [value_info(name, TensorType.of(x)) for name, x in feeds.items()]
        opset = options.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            ir_version=IR_VERSION,
            opset_imports=opset_imports({domain_of(node): 1, ONNX_DOMAIN: opset}),
        )
        return cls.prepare(model, device, **options).run(feeds)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
