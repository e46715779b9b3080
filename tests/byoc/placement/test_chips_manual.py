import re
from pathlib import Path

import byoc

PAGE = (Path(__file__).parents[3] / "docs" / "chips.md").read_text(encoding="utf-8")


def test_the_examples_run():
    examples = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    assert "assert" in examples
    try:
        exec(examples, {"__name__": "manual"})
    finally:
        byoc.unregister("npu")
