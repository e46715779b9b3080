"""The compiler's driver: from a user's options to a `Build`, and from a model to an artifact."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from byoc.building.build import Build, BuiltArtifact
from byoc.building.strategy import SearchResult, Strategy
from byoc.frontend.pytorch import ExportedProgram, OnnxProgram, as_source
from byoc.frontend.source import Shapes, Source
from byoc.passes.manager import PassManager
from byoc.passes.state import checked_patterns
from byoc.placement.replay import PartitionInput, targets_needed
from byoc.placement.targets import TargetSet
from byoc.program.link import EXECUTOR_CHOICES
from byoc.report import warn_of
from byoc.search.settings import Search, search_of
from byoc.support import arguments
from byoc.support.arguments import PathLike
from byoc.target import Target
from core_ir.errors import OptionError
from core_ir.ops.quantisation import ROUNDINGS
from json_runtime.plugin.errors import suggest


def partition_and_build(
    model: Source | ExportedProgram | OnnxProgram,
    targets: Iterable[Target | str] = (),
    *,
    host: Target | str = arguments.DEFAULT_HOST,
    fallback: Target | str | None = arguments.DEFAULT_FALLBACK,
    executor: str = arguments.DEFAULT_EXECUTOR,
    shapes: Shapes | None = None,
    state: Mapping[str, str] | None = None,
    strategy: str | Search = arguments.DEFAULT_STRATEGY,
    plan: PathLike | None = None,
    save_plan: PathLike | None = None,
    pin: Mapping[str, str] | None = None,
    freeze: bool = False,
    rounding: str = arguments.DEFAULT_ROUNDING,
    strict: bool = False,
    require: str | None = None,
    cache: bool = True,
    dump_ir: PathLike | None = None,
) -> BuiltArtifact:
    """Split a model among backends, and compile it.

    Args:
        model: A path (ONNX, or the IR's text), a `ModelProto`, an `IRModule`, or PyTorch's
            `ExportedProgram` or `ONNXProgram`.
        targets: The backends that are offered the model's nodes, by priority.
        host: Takes what no target takes.
        fallback: Takes what the host lacks, with a warning. With None, the build fails instead.
        executor: How the artifact is run.
        shapes: The shapes of inputs, by name, where the model leaves sizes open.
        state: For each input that is the last run's output, that output. `*` matches any text.
        strategy: "greedy" places nodes by priority; "search", or a `Search`, by measurement.
        plan: The file of a plan, which places them instead.
        save_plan: Where to write the placement, as a plan.
        pin: Targets for single ONNX nodes, by name. One that cannot be honoured is an error.
        freeze: Turn each input that has a default value into a constant.
        rounding: Whose arithmetic quantised ops follow: "onnx", or "tflite", which is all integer.
        strict: Fail if a backend's codegen does, instead of giving its nodes to the next target.
        require: A target that must take everything. It implies `strict`.
        cache: Use and fill the compile cache.
        dump_ir: A folder for the IR after each pass, and for each backend's source.
    """
    options = {name: value for name, value in locals().items() if name != "model"}
    build = configure(**options)
    artifact = build.compile(build.read(as_source(model)))
    warn_of(artifact.report.warnings)
    return artifact


def configure(targets: Iterable[Target | str] = (), **given: Any) -> Build:
    """Check the options of `partition_and_build`, and make the build that they describe.

    That function's signature is the one list of the options and their defaults.
    """
    defaults = partition_and_build.__kwdefaults__ or {}
    for name in (name for name in given if name not in defaults):
        hint = suggest(name, ["targets", *defaults], "It has")
        raise OptionError(f"a build has no option {name!r}. {hint}")
    options = SimpleNamespace(**defaults | given)
    search = search_of(options.strategy)
    find_plan = partial(_find_plan, search) if search else None
    strategy = Strategy.of(find_plan, options.plan, options.save_plan)
    if strategy.plan and isinstance(targets, Sequence) and not targets:
        targets = targets_needed(strategy.plan)
    target_set = TargetSet.of(targets, options.host, options.fallback, options.pin)
    if options.require is not None:
        target_set.require_known(options.require, "require")
    if search and options.require:
        raise OptionError(f"there is nothing to search if {options.require!r} must take all")
    shapes = {} if options.shapes is None else options.shapes
    return Build(
        target_set,
        executor=arguments.choice("executor", options.executor, EXECUTOR_CHOICES),
        shapes=arguments.of_type("shapes", shapes, Mapping, "a dict of shapes by input"),
        state={} if options.state is None else checked_patterns(options.state),
        strategy=strategy,
        freeze=arguments.flag("freeze", options.freeze),
        rounding=arguments.choice("rounding", options.rounding, ROUNDINGS),
        strict=arguments.flag("strict", options.strict) or options.require is not None,
        require=options.require,
        cache=arguments.flag("cache", options.cache),
        pass_manager=PassManager(arguments.optional_path("dump_ir", options.dump_ir)),
    )


def _find_plan(search: Search, partition_input: PartitionInput) -> SearchResult:
    from byoc.search.run import find_plan  # most builds need none of its libraries

    return find_plan(partition_input, search)
