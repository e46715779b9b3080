"""Timing the entries of a trial by turns. It runs in a worker, which may die of it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from byoc.building.generation import CodegenError
from byoc.search.candidate_timer import CandidateTimer, DroppedError
from byoc.search.trial import Dropped, Outcome, Setup, Trial
from byoc.support import progress
from core_ir.errors import ByocError

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
_PIECE_SECONDS, _WHOLE_SECONDS = 0.08, 2.0
"""For each entry. After the fewest rounds, more are run until this time is used."""
_HOPELESS = 4
"""An entry this many times slower than the best is not run again once it has had its time."""


def run_trial(
    setup: Setup, trial: Trial, wanted: Collection[int], announce: Callable[[int], None]
) -> dict[int, Outcome]:
    """Time the entries at these positions. `announce` hears of each before any of its code runs."""
    outcomes: dict[int, Outcome] = {}
    racers: dict[int, CandidateTimer] = {}

    @contextmanager
    def turn_of(position: int) -> Iterator[None]:
        announce(position)
        try:
            with progress.listening(lambda *_: announce(position)):
                yield
        except DroppedError as error:
            outcomes[position] = error.dropped
        except CodegenError as error:
            outcomes[position] = Dropped("uncompiled", str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ByocError) else repr(error)
            outcomes[position] = Dropped("failed", reason)

    for position in wanted:
        with turn_of(position):
            racers[position] = CandidateTimer(setup)
            racers[position].prepare(trial, trial.entries[position])
    allowance = _WHOLE_SECONDS if trial.is_whole else _PIECE_SECONDS
    for done in range(_MOST_ROUNDS):
        running = {at: racer for at, racer in racers.items() if at not in outcomes}
        best = min((racer.seconds for racer in running.values()), default=0.0)
        running = {
            at: racer
            for at, racer in running.items()
            if racer.spent < allowance or racer.seconds <= _HOPELESS * best
        }
        if done >= _FEWEST_ROUNDS and sum(r.spent - allowance for r in running.values()) >= 0:
            break
        for position, racer in running.items():
            with turn_of(position):
                racer.take_turn(trial.cold_bytes, allowance)
    for position, racer in racers.items():
        with turn_of(position):
            racer.close()
    return {at: r.cost for at, r in racers.items()} | outcomes
