"""Stream text from a Hugging Face language model, with its key/value cache as state.

python examples/generate.py FOLDER "Once upon a time" [--tokens 100]

The folder has `model.onnx` and `tokenizer.json`, as optimum and onnxruntime-genai export them.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import byoc


def tokens_after(model, prompt):
    """Yield the likeliest next token, again and again."""
    names, state = {spec.name for spec in model.inputs}, model.new_state()
    new, seen = prompt, 0
    while True:
        feeds = {
            "input_ids": np.int64([new]),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new))[None],
        }
        logits = model.run({name: feeds[name] for name in names & feeds.keys()}, state=state)[0]
        seen, new = seen + len(new), [int(logits[0, -1].argmax())]
        yield new[0]


def generate(folder, text, most):
    tokenizer = Tokenizer.from_str(
        (folder / "tokenizer.json").read_text(encoding="utf-8")
    ).compile()
    if not (prompt := tokenizer.encode(text).ids):
        sys.exit("error: the prompt has no tokens")
    ends = {id_ for id_, token in tokenizer.added_tokens.items() if token.special}
    state = {"past_key_values.*": "present.*"}
    with byoc.load(byoc.partition_and_build(folder / "model.onnx", state=state)) as model:
        stream, times = tokenizer.decode_stream(prompt), []
        print(text, end="", flush=True)
        for _, token in zip(range(most), tokens_after(model, prompt), strict=False):
            times.append(time.perf_counter())
            if token in ends:
                break
            print(stream.step(token) or "", end="", flush=True)
    print()
    if times[1:]:
        print(f"{np.diff(times).mean() * 1e3:.1f} ms for each token", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    arguments = parser.parse_args()
    try:
        generate(arguments.folder, arguments.prompt, arguments.tokens)
    except (OSError, byoc.ByocError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
