"""`byoc explain`: the tables of an explanation, and the story of one node."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from rich.filesize import decimal

from byoc.cli import flags
from byoc.cli.build import show_reasons
from byoc.cli.terminal import show, show_json, show_table, show_warnings, working
from byoc.support.wording import percent, tally
from core_ir.errors import OptionError
from json_runtime.system.files import opened, reason_of

if TYPE_CHECKING:
    from byoc.tools.explain.facts import Explanation, Story
    from byoc.tools.explain.graph import OfferedOp, TensorInfo

Row = tuple[object, ...]


@click.command()
@click.argument("model", type=flags.FILE)
@click.option("--node", metavar="NAME", help="Tell what became of this ONNX node, and no more.")
@click.option("--html", type=flags.FILE, help="Also draw the graph, on one self-contained page.")
@click.option(
    "--profile", type=flags.FILE, help="What `byoc profile --json` printed, for the page's times."
)
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    help="How many rows of each table to show. With 0, all.",
)
@flags.build_flags
@flags.as_json
@flags.verbose
def explain(
    model: Path,
    node: str | None,
    html: Path | None,
    profile: Path | None,
    top: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Say why MODEL is split as it is, and what to implement next. No code is generated."""
    from byoc.building.strategy import require_everything
    from byoc.driver import configure
    from byoc.tools.explain import explanation_of

    flags.refuse_overwriting("html")
    if profile is not None and html is None:
        raise click.UsageError("--profile is for the page: add --html")
    seconds = None if profile is None else _seconds_in(profile)
    with working(f"Explaining {model.name}"):
        build = configure(**options)
        module = build.read(model)
        partitioned = build.partition(module)
        suggest = node is None or html is not None
        explanation = explanation_of(model, build, module, partitioned, suggest)
    story = None if node is None else explanation.node(node)
    if html is not None:
        explanation.save_html(html, seconds)
    show_warnings(explanation.warnings)
    if as_json:
        show_json(msgspec.to_builtins(story or explanation))
    elif story:
        show_story(story, explanation.steps)
    else:
        _show_explanation(explanation, top or None)
    if html is not None and not as_json:
        show(f"\nSaved {html} ({decimal(html.stat().st_size)}).")
    require_everything(partitioned, build.require)


class _SavedProfile(msgspec.Struct):
    seconds_by_node: dict[str, float]


def _seconds_in(profile: Path) -> dict[str, float]:
    try:
        with opened(profile) as file:
            return msgspec.json.decode(file.read(), type=_SavedProfile).seconds_by_node
    except OSError as error:
        raise OptionError(f"cannot read {profile}: {reason_of(error)}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OptionError(f"{profile} is not from `byoc profile --json`: {error}") from None


def _show_explanation(facts: Explanation, top: int | None) -> None:
    headers = ["target", "device", ">regions", ">nodes", ">share", ">operations", ">share"]
    show_table(headers, _share_rows(facts))
    headers = [">region", "target", ">operations", ">reads", ">gives", "ops"]
    _show_some(headers, list(_region_rows(facts)), top)
    _show_some(["crossing from", "to", ">tensors", ">bytes"], list(_crossing_rows(facts)), top)
    _show_some(["copies from", "to", ">tensors", ">bytes"], list(_copy_rows(facts)), top)
    show_reasons("declined by", facts.rejected, top)
    show_reasons("near miss of", facts.near_misses, top)
    _show_some(["not merged on", ">times", "regions", "reason"], list(_split_rows(facts)), top)
    rows: list[Row] = [
        (s.target, ", ".join(s.ops), len(s.nodes), " ".join(filter(None, [s.summary, s.caveat])))
        for s in facts.suggestions
    ]
    _show_some(["implement next in", "ops", ">nodes", "effect"], rows, top)
    if facts.open_sizes:
        show(f"\nThese open sizes count as 1: {', '.join(facts.open_sizes)}.")


def _show_some(headers: list[str], rows: Sequence[Row], top: int | None) -> None:
    if shown := rows[:top]:
        show("")
        show_table(headers, shown)
    if rest := len(rows) - len(shown):
        show(f"... and {rest} more, which --top 0 shows.")


def _share_rows(facts: Explanation) -> Iterator[Row]:
    for t in facts.targets:
        shares = t.nodes, percent(t.node_share), _amount(t.operations), percent(t.operation_share)
        yield t.target, t.device, t.regions, *shares


def _region_rows(facts: Explanation) -> Iterator[Row]:
    for number, r in enumerate(facts.regions, 1):
        traffic = decimal(r.bytes_in), decimal(r.bytes_out)
        yield number, r.target, _amount(r.operations), *traffic, tally(r.ops)


def _crossing_rows(facts: Explanation) -> Iterator[Row]:
    return _traffic([(each.source, each.target, each.bytes) for each in facts.crossings])


def _copy_rows(facts: Explanation) -> Iterator[Row]:
    return _traffic([(each.source, each.target, each.bytes) for each in facts.copies])


def _traffic(moves: list[tuple[str, str, int]]) -> Iterator[Row]:
    for way, count in Counter(move[:2] for move in moves).items():
        yield *way, count, decimal(sum(move[2] for move in moves if move[:2] == way))


def _split_rows(facts: Explanation) -> Iterator[Row]:
    numbers = {region.symbol: number for number, region in enumerate(facts.regions, 1)}
    pairs: dict[tuple[str, str], list[str]] = defaultdict(list)
    hosts = [share.target for share in facts.targets if share.role == "host"]
    # The host's are the mirror image of the others.
    for split in [split for split in facts.splits if split.target not in hosts] or facts.splits:
        pair = f"{numbers[split.first]} and {numbers[split.second]}"
        pairs[split.target, split.reason].append(pair)
    for (target, reason), same in sorted(pairs.items(), key=lambda item: -len(item[1])):
        yield target, len(same), same[0] + (", ..." if same[1:] else ""), reason


def _amount(count: float) -> str:
    for prefix in ("", " k", " M", " G"):
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:,.2f} T"


def show_story(story: Story, steps: list[OfferedOp]) -> None:
    subject = f"{story.op} {story.node!r}"
    if not story.steps:
        show(f"No run computes {subject}: it was folded, simplified away or never needed.")
    elif len(story.steps) > 1:
        show(f"{subject} became {len(story.steps)} ops.\n")
    for i, (position, step) in enumerate(story.steps.items()):
        form = "" if step.ops == [step.op] else f", as {step.op},"
        place = f"on {step.target}" if step.target else "in the executor"
        show("\n" * bool(i) + f"{subject}{form} runs {place}.")
        for label, text in _story_lines(story.node, position, steps):
            show(f"  {label:<12}{text}")


def _story_lines(name: str, position: int, steps: list[OfferedOp]) -> Iterator[tuple[str, str]]:
    step = steps[position]
    if step.region:
        yield "region", step.region
    if step.inside:
        yield "inside", ", ".join(step.inside)
    if others := [node for node in step.nodes if node != name]:
        yield "one op with", ", ".join(map(repr, others))
    if step.rule:
        partners = ", ".join(_named(steps[i]) for i in step.match if i != position)
        yield "rule", repr(step.rule) + (f", with {partners}" if partners else "")
    for target, reason in step.declined.items():
        yield "declined", f"{target}: {reason}"
        if target in step.near_misses:
            yield "near miss", step.near_misses[target]
    yield "arithmetic", f"{step.operations:,} operations"
    for tensor in step.inputs:
        yield "reads", f"{tensor.name!r} {tensor.type}, {_source(tensor, steps)}"
    for tensor in step.outputs:
        yield "gives", f"{tensor.name!r} {tensor.type}"
    for reader in steps:
        if any(tensor.source == position for tensor in reader.inputs):
            yield "read by", _placed(reader)


def _source(tensor: TensorInfo, steps: list[OfferedOp]) -> str:
    if tensor.source is None:
        return "a constant" if tensor.is_constant else "an input"
    return f"from {_placed(steps[tensor.source])}"


def _named(step: OfferedOp) -> str:
    return f"{step.op} {step.nodes[0]!r}" if step.nodes else step.op


def _placed(step: OfferedOp) -> str:
    return f"{_named(step)} on {step.target}" if step.target else _named(step)
