"""Which of oneDNN's algorithms each op is. The rules and the runtime both read these tables."""

from collections.abc import Callable, Mapping
from ctypes import c_float
from typing import NamedTuple

from byoc_dnnl.library import Algorithm


class Eltwise(NamedTuple):
    algorithm: Algorithm
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def parameters(self) -> tuple[c_float, c_float]:
        return c_float(self.alpha), c_float(self.beta)


_GELUS = {"none": Algorithm.GELU_ERF, "tanh": Algorithm.GELU_TANH}

ACTIVATIONS: Mapping[str, Callable[..., Eltwise]] = {
    "Abs": lambda: Eltwise(Algorithm.ABS),
    "Elu": lambda alpha: Eltwise(Algorithm.ELU, alpha),
    "Gelu": lambda approximate: Eltwise(_GELUS[approximate]),
    "HardSigmoid": lambda alpha, beta: Eltwise(Algorithm.HARD_SIGMOID, alpha, beta),
    "HardSwish": lambda: Eltwise(Algorithm.HARD_SWISH, 1 / 6, 0.5),
    "LeakyRelu": lambda alpha: Eltwise(Algorithm.RELU, alpha),
    "Neg": lambda: Eltwise(Algorithm.LINEAR, -1.0),
    "Relu": lambda: Eltwise(Algorithm.RELU),
    "Sigmoid": lambda: Eltwise(Algorithm.LOGISTIC),
    "Sqrt": lambda: Eltwise(Algorithm.SQRT),
    "Swish": lambda alpha: Eltwise(Algorithm.SWISH, alpha),
    "Tanh": lambda: Eltwise(Algorithm.TANH),
}
"""Each takes the attributes of its op. Clip is apart, since its bounds are operands."""

BINARY = {"Add": Algorithm.ADD, "Sub": Algorithm.SUB, "Mul": Algorithm.MUL, "Div": Algorithm.DIV}
POOLS = {
    "MaxPool": Algorithm.POOL_MAX,
    "GlobalMaxPool": Algorithm.POOL_MAX,
    "AveragePool": Algorithm.POOL_MEAN,
    "GlobalAveragePool": Algorithm.POOL_MEAN,
}
SOFTMAX = {"Softmax": Algorithm.SOFTMAX, "LogSoftmax": Algorithm.LOG_SOFTMAX}
