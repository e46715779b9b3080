"""What a user may say about a search."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

from byoc.running.inputs import Devices, Inputs, LoadOptions
from byoc.support import arguments
from byoc.target import parse_options
from core_ir.errors import OptionError
from json_runtime.plugin.options import fill


@dataclass(frozen=True, kw_only=True)
class Search:
    """The options of a search, to pass as `strategy=`. "search" is one with these defaults."""

    budget: float = 120.0
    """The seconds that timing pieces of the model may take. Whole models are always timed."""
    timeout: float = 120.0
    """The seconds after which a build, a load or a run that shows no progress counts as hung."""
    threads: int | None = None
    """As for `load`."""
    inputs: Inputs | None = field(default=None, repr=False)
    """Typical inputs, or their .npz file. Without them, all sizes must be fixed."""
    devices: Devices | None = None
    """As for `load`."""
    executor: Executor | None = None
    """Where to measure, if not here. Its workers must be alike, and have byoc installed."""

    def __post_init__(self) -> None:
        arguments.seconds("budget", self.budget, may_be_zero=True)
        arguments.seconds("timeout", self.timeout)
        LoadOptions.of(self.threads, self.devices)
        if not isinstance(self.executor, Executor | None):
            raise OptionError(
                f"executor must be a concurrent.futures.Executor, not {self.executor!r:.60}."
                " Dask's client gives one with get_executor()"
            )


@dataclass(frozen=True)
class _TextOptions:
    budget: float = Search.budget
    timeout: float = Search.timeout
    threads: int | None = None
    inputs: str | None = None


def search_of(strategy: object) -> Search | None:
    """Take a search as it is, or parse "search:budget=30,inputs=x.npz". "greedy" gives None."""
    if isinstance(strategy, Search):
        return strategy
    if isinstance(strategy, str) and strategy == "greedy":
        return None
    if not isinstance(strategy, str) or strategy.partition(":")[0] != "search":
        raise OptionError(f"there is no strategy {strategy!r}: choose 'greedy' or 'search'")
    name, options = parse_options("strategy", strategy)
    return Search(**vars(fill(_TextOptions, options, f"strategy {name!r}")))
