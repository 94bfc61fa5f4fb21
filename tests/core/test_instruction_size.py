import pytest

import cubek_jax as ck

OPEN = (None, None, None)


def never():
    raise AssertionError("the fallback sizes were asked for")


@pytest.mark.parametrize(
    ("size", "forced", "unsupported", "expected"),
    [
        ((128, 32, 64), OPEN, [], (32, 8, 16)),
        ((127, 32, 64), OPEN, [], (16, 16, 16)),
        ((32, 128, 64), OPEN, [], (8, 32, 16)),
        ((128, 32, 64), OPEN, [(32, 8, 16)], (16, 16, 16)),
        ((64, 64, 64), OPEN, [(16, 16, 16)], (8, 8, 8)),
        ((128, 32, 64), (16, None, None), [], (16, 16, 16)),
        ((32, 128, 64), (8, None, 8), [], (8, 8, 8)),
    ],
)
def test_the_first_supported_rung_that_matches_wins(size, forced, unsupported, expected):
    found = ck.find_instruction_size(size, forced, lambda *rung: rung not in unsupported, never)
    assert isinstance(found, ck.TileSize)
    assert (found.m, found.n, found.k) == expected


def test_fallback_sizes_are_filtered_but_not_questioned():
    sizes = [(4, 4, 4), (2, 4, 1), (2, 2, 2)]
    found = ck.find_instruction_size((9, 9, 9), (2, None, None), lambda *_: False, lambda: sizes)
    assert found == (2, 4, 1)


def test_forcing_adds_no_candidate():
    assert ck.find_instruction_size((64, 64, 64), (32, 8, 16), lambda *_: True, list) is None


def test_a_ladder_gets_the_problem_size():
    def ladder(size):
        return [(64, size.n, 16)]

    found = ck.find_instruction_size((1, 48, 3), OPEN, lambda *_: True, never, ladder=ladder)
    assert found == (64, 48, 16)
