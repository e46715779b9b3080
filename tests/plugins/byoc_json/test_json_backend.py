import numpy as np
import pytest

import byoc
from byoc.testing import BackendSuite
from core_ir.text import parse


class TestJson(BackendSuite):
    target = "json"
    cases_per_op = 1


def test_a_failure_names_its_node_and_the_model_goes_on():
    model = parse("""
    const @table: float32[3] = [10, 20, 30]
    func main(%i: int64[2]) {
      %picked = Gather(@table, %i, axis=0) from Gather "/embed"
      %y = Neg(%picked) from Neg "/neg"
      return %y
    }""")
    with byoc.load(byoc.partition_and_build(model, ["json"], require="json")) as loaded:
        with pytest.raises(byoc.RunError, match=r"^Gather '/embed': .*range"):
            loaded.run({"i": [0, 3]})
        np.testing.assert_array_equal(loaded.run({"i": [2, -3]})[0], [-30, -10])
