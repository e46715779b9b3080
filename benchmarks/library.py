"""Median latency of an exported library, beside the same artifact under `byoc.load`.

The library is called through its folder's module for Python, which copies each output.
"""

import argparse
import tempfile
from pathlib import Path

import harness
import zoo

import byoc
from byoc.testing.library import binding_of


def measure(name, thread_counts, folder):
    path, feeds = zoo.exported(name)
    byoc.partition_and_build(path, fallback=None).save(folder / "model.byoc")
    files = byoc.export_lib(folder / "model.byoc", folder).metadata["files"]
    binding = binding_of(folder / "model.py")
    for threads in thread_counts:
        with (
            binding.Model(threads=threads) as library,
            byoc.load(folder / "model.byoc", threads=threads) as python,
        ):
            assert harness.largest_error(library.run(feeds), python.run(feeds)) == 0
            ms = harness.median_ms({"library": library.run, "python": python.run}, feeds)
        cells = (f"{x:.2f}" for x in (*ms.values(), ms["library"] / ms["python"]))
        harness.print_row(name, threads, *cells, files["libmodel.so"] // 1000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenetv2", "minilm"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    columns = "model", "threads", "library, ms", "`byoc.load`, ms", "ratio", "library, kB"
    harness.print_row(*columns, is_header=True)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, options.threads, Path(folder))


if __name__ == "__main__":
    main()
