"""What is fuzzed, from which seeds, and how text is mutated.

A target takes bytes. It may raise a `ByocError`, and whatever else it raises is a bug.
"""

import re
import tempfile
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx

import byoc
from byoc import registry
from byoc.frontend import import_onnx
from byoc.passes import SIMPLIFY
from core_ir.text import parse, to_text
from core_ir.verify import verify
from json_runtime.format.archive import read_archive, write_archive
from json_runtime.format.artifact import read_artifact
from json_runtime.format.program import While, walk
from json_runtime.format.sizes import SizeResolver, symbols_in
from json_runtime.plugin.options import fill
from support import dynamic_cases, op_cases
from support.models import dense_layer

_TOKEN = re.compile(rb'(?P<number>-?\d+(?:\.\d+)?)|(?P<string>"[^"\n]*")|(?P<word>\w+)|[^\s]')
_EDGES = b"0 1 -1 2 3 -2 5 33 65536 2147483648 9223372036854775807 -9223372036854775808 1e39 0.5"
_LARGEST_RUN = 1 << 20


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], None]
    make_seeds: Callable[[], list[bytes]]

    def __call__(self, data):
        """Whether it was accepted."""
        with suppress(byoc.ByocError), warnings.catch_warnings(action="ignore"):
            self.check(data)
            return True
        return False

    @cached_property
    def seeds(self):
        return self.make_seeds()

    @cached_property
    def _vocabulary(self):
        tokens = {(t.lastgroup, t[0]) for seed in self.seeds for t in _TOKEN.finditer(seed)}
        words = {kind: sorted(text for k, text in tokens if k == kind) for kind, _ in tokens}
        return words | {"number": _EDGES.split()}

    def mutated(self, data, random):
        """Mostly a token gives way to one of its kind, which gets past a parser's first lines."""
        for _ in range(random.choice([1, 1, 2, 3])):
            if not (tokens := list(_TOKEN.finditer(data))):
                break
            numbers = [token for token in tokens if token.lastgroup == "number"]
            token = random.choice(random.choice([tokens, numbers or tokens]))
            kin = [other[0] for other in tokens if other.lastgroup == token.lastgroup]
            strangers = self._vocabulary.get(token.lastgroup, kin)
            news = [*random.choices(strangers, k=4), *random.choices(kin, k=2)]
            new = random.choice([*news, b"", token[0] + b"," + token[0]])
            data = data[: token.start()] + new + data[token.end() :]
        return data


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="byoc-fuzz-")


def _file(name, data=b""):
    (path := Path(_scratch().name, name)).unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def _models():
    one_of_each = {case.op: case for case in op_cases.CASES}.values()
    models = [case.model() for case in one_of_each] + [case.model for case in dynamic_cases.CASES]
    return [model for model in models if model.ByteSize() < 2000]


def _simplify(module):
    verify(module)
    for simplification in SIMPLIFY:
        verify(module := simplification(module))


def _check_model(data):
    _simplify(import_onnx(_file("model.onnxtxt", data)))


def _check_ir(data):
    verify(module := parse(data.decode(errors="replace")))
    text = to_text(module)
    try:
        assert to_text(parse(text)) == text
    except byoc.ByocError as error:
        raise AssertionError(f"what was printed does not parse: {error}") from None
    if "main" in module.functions:
        _simplify(module)


def _check_target(data):
    target = byoc.Target.of(data.decode(errors="replace"))
    fill(registry.backend_class(target.name).Options, target.options, f"target {target.name!r}")
    assert byoc.Target.of(str(target)) == target


def _target_seeds():
    return [
        b"json",
        b"llvm:cpu=avx2,winograd=false",
        b"ort:repack=true, custom_ops=a,b.so,ops=Conv+Relu",
        b"c:saves_memory=1,ops=Add,com.acme::Odd",
    ]


@cache
def _artifacts():
    """Their kernels are Python, so a lie about a size cannot corrupt the fuzzer's memory."""
    models = [
        dense_layer(),
        dense_layer("float[n,4] x"),
        *(c.model for c in dynamic_cases.CASES[:12]),
    ]
    files = []
    for model in models:
        artifact = byoc.partition_and_build(model, ["json"])
        if all(module.runtime == "json" for module in artifact.modules):
            artifact.save(path := _file("seed.byoc"))
            files.append(path.read_bytes())
    return files


def _check_archive(data):
    """The seal is made good, or else nothing would get past it."""
    read_artifact(_file("model.byoc", data[:-19] + b"byoc crc32=%08x" % zlib.crc32(data[:-19])))


def _listed(file):
    """A line for each member: its name, and its bytes with any newline made a space."""
    members = read_archive(_file("seed.byoc", file)).items()
    lines = [f"{name} ".encode() + bytes(data).replace(b"\n", b" ") for name, data in members]
    return b"\n".join(lines)


def _check_artifact(data):
    members = (line.partition(b" ") for line in data.split(b"\n"))
    names = {name.decode("ascii", "ignore")[:99]: [contents] for name, _, contents in members}
    write_archive(path := _file("model.byoc"), names)
    program = (artifact := read_artifact(path)).program
    twos = SizeResolver(dict.fromkeys(symbols_in(s for b in program.buffers for s in b.shape), 2))
    may_not_end = any(isinstance(each, While) for each in walk(program.instructions))
    with byoc.load(artifact, threads=1) as model:
        if not may_not_end and sum(map(twos.nbytes, program.buffers)) < _LARGEST_RUN:
            types = {spec.name: twos.type(spec) for spec in model.inputs}
            model.run({name: np.ones(t.shape, t.dtype.numpy) for name, t in types.items()})


TARGETS = {
    "onnx": Target(_check_model, lambda: [onnx.printer.to_text(m).encode() for m in _models()]),
    "ir": Target(_check_ir, lambda: [to_text(import_onnx(m)).encode() for m in _models()]),
    "target": Target(_check_target, _target_seeds),
    "archive": Target(_check_archive, _artifacts),
    "artifact": Target(_check_artifact, lambda: list(map(_listed, _artifacts()))),
}
