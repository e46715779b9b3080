from byoc.support.bisection import each_culprit, minimise

ITEMS = list(range(40))


def failing_on(*groups):
    """Items fail if they hold all of one group. The failure is the items themselves."""
    return lambda items: tuple(items) if any({*group} <= {*items} for group in groups) else None


def test_minimising_keeps_only_what_the_failure_needs():
    assert minimise(ITEMS, "all", failing_on([17, 20, 25])) == ([17, 20, 25], (17, 20, 25))


def test_every_culprit_is_found_with_its_own_failure():
    found = each_culprit(ITEMS, "all", failing_on([3], [28, 31]), lambda: False)
    assert list(found) == [(3, (3,)), (31, tuple(range(20, 32)))]
