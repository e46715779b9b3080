"""`byoc explain`: the tables of an explanation, and the story of one node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from rich.filesize import decimal

from byoc.cli import flags
from byoc.cli.build import show_reasons
from byoc.cli.terminal import show, show_json, show_section, show_table, show_warnings, working
from byoc.support.wording import percent, tally

if TYPE_CHECKING:
    from byoc.tools.explain import Crossing, Explanation, NodeStory
    from byoc.tools.explain.graph import OfferedOp, TensorInfo

Row = tuple[object, ...]


@click.command()
@click.argument("model", type=flags.FILE)
@flags.option("--node", metavar="NAME", help="Tell what became of this ONNX node, and no more.")
@flags.option("--html", type=flags.FILE, help="Also draw the graph, on one self-contained page.")
@flags.option(
    "--profile", type=flags.FILE, help="What `byoc profile --json` printed, for the page's times."
)
@flags.option(
    "--top",
    type=click.IntRange(min=0),
    default=10,
    help="How many rows of each table to show. With 0, all.",
)
@flags.build_flags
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
    with working(f"Explaining {model.name}"):
        build = configure(**options)
        suggest = node is None or html is not None
        partitioned, explanation = explanation_of(model, build, profile, suggest)
    story = None if node is None else explanation.node(node)
    if html is not None:
        explanation.save_html(html)
    show_warnings(explanation.warnings)
    if as_json:
        show_json(msgspec.to_builtins(story or explanation))
    elif story:
        _show_story(story, explanation.steps)
    else:
        _show_explanation(explanation, top or None)
    if html is not None and not as_json:
        show(f"\nSaved {html} ({decimal(html.stat().st_size)}).")
    require_everything(partitioned, build.require)


def _show_explanation(result: Explanation, top: int | None) -> None:
    section = partial(show_section, most=top, rest=", which --top 0 shows")
    headers = ["target", "device", ">regions", ">nodes", ">share", ">operations", ">share"]
    show_table(headers, _target_rows(result))
    headers = [">region", "target", ">operations", ">reads", ">gives", "ops"]
    section(headers, _region_rows(result))
    section(["crossing from", "to", ">tensors", ">bytes"], _traffic_rows(result.crossings))
    section(["copies from", "to", ">tensors", ">bytes"], _traffic_rows(result.copies))
    show_reasons("declined by", result.rejected, top)
    show_reasons("near miss of", result.near_misses, top)
    section(["not merged on", ">times", "regions", "reason"], _split_rows(result))
    rows: list[Row] = [
        (t.value, t.target, decimal(t.bytes), t.reason)
        for t in sorted(result.transpositions, key=lambda t: -t.bytes)
    ]
    section(["transposed", "on", ">bytes", "reason"], rows)
    rows = [
        (s.target, ", ".join(s.ops), len(s.nodes), " ".join(filter(None, [s.summary, s.caveat])))
        for s in result.suggestions
    ]
    section(["implement next in", "ops", ">nodes", "effect"], rows)
    if result.open_sizes:
        show(f"\nThese open sizes count as 1: {', '.join(result.open_sizes)}.")


def _target_rows(result: Explanation) -> Iterator[Row]:
    for t in result.targets:
        shares = (
            t.nodes,
            percent(t.node_share),
            _with_si_prefix(t.operations),
            percent(t.operation_share),
        )
        yield t.target, t.device, t.regions, *shares


def _region_rows(result: Explanation) -> Iterator[Row]:
    for number, r in enumerate(result.regions, 1):
        traffic = decimal(r.bytes_in), decimal(r.bytes_out)
        yield number, r.target, _with_si_prefix(r.operations), *traffic, tally(r.ops)


def _traffic_rows(crossings: list[Crossing]) -> Iterator[Row]:
    """Total the tensors and bytes that go each way between two targets or devices."""
    for way in dict.fromkeys((each.source, each.target) for each in crossings):
        sizes = [each.bytes for each in crossings if (each.source, each.target) == way]
        yield *way, len(sizes), decimal(sum(sizes))


def _split_rows(result: Explanation) -> Iterator[Row]:
    numbers = {region.symbol: number for number, region in enumerate(result.regions, 1)}
    pairs: dict[tuple[str, str], list[str]] = defaultdict(list)
    hosts = [share.target for share in result.targets if share.role == "host"]
    # The host's are the mirror image of the others.
    for split in [split for split in result.splits if split.target not in hosts] or result.splits:
        pair = f"{numbers[split.first]} and {numbers[split.second]}"
        pairs[split.target, split.reason].append(pair)
    for (target, reason), same in sorted(pairs.items(), key=lambda item: -len(item[1])):
        yield target, len(same), same[0] + (", ..." if same[1:] else ""), reason


def _with_si_prefix(count: float) -> str:
    for prefix in ("", " k", " M", " G"):
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:,.2f} T"


def _show_story(story: NodeStory, steps: list[OfferedOp]) -> None:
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
        partners = ", ".join(_describe_op(steps[i]) for i in step.match if i != position)
        yield "rule", repr(step.rule) + (f", with {partners}" if partners else "")
    for target, reason in step.declined.items():
        yield "declined", f"{target}: {reason}"
        if target in step.near_misses:
            yield "near miss", step.near_misses[target]
    yield "arithmetic", f"{step.operations:,} operations"
    for tensor in step.inputs:
        yield "reads", f"{tensor.name!r} {tensor.type}, {_describe_source(tensor, steps)}"
    for tensor in step.outputs:
        yield "gives", f"{tensor.name!r} {tensor.type}"
    for reader in steps:
        if any(tensor.source == position for tensor in reader.inputs):
            yield "read by", _describe_op_and_target(reader)


def _describe_source(tensor: TensorInfo, steps: list[OfferedOp]) -> str:
    if tensor.source is None:
        return "a constant" if tensor.is_constant else "an input"
    return f"from {_describe_op_and_target(steps[tensor.source])}"


def _describe_op(step: OfferedOp) -> str:
    return f"{step.op} {step.nodes[0]!r}" if step.nodes else step.op


def _describe_op_and_target(step: OfferedOp) -> str:
    return f"{_describe_op(step)} on {step.target}" if step.target else _describe_op(step)
