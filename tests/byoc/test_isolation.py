import signal

import pytest

from byoc.support.isolation import Forked


def test_a_child_that_never_answers_times_out_and_the_next_call_gets_another():
    with Forked(lambda hangs, tell: signal.pause() if hangs else "answer") as child:
        with pytest.raises(TimeoutError):
            child.call(True, timeout=0.01)
        assert child.call(False) == "answer"
