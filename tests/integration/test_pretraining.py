"""The parts of examples/pretrain.py that its comparison with plain JAX cannot check."""

import itertools
import sys

import jax
import numpy as np
import pytest

import mixtral
import packing
import pretrain

TEXTS = [b"a ferry", b"two goats and a crate of umbrellas", b"x", "dawn \N{SNOWMAN}".encode()]


def test_packed_rows_hold_every_document_once_an_epoch_with_its_own_ids_and_positions():
    batches = list(itertools.islice(packing.batches(TEXTS, 2, 9), 7))
    tokens, labels, ids, positions = (np.concatenate(x) for x in zip(*batches, strict=True))
    seen = bytes(labels.ravel().tolist()).split(packing.BOUNDARY)
    assert sorted(seen[:4]) == sorted(seen[4:8]) == sorted(TEXTS)
    assert seen[:4] != seen[4:8]
    np.testing.assert_array_equal(tokens.ravel()[1:], labels.ravel()[:-1])
    counted = [n for text in seen for n in range(len(text) + 1)]
    np.testing.assert_array_equal(positions.ravel(), counted[: positions.size])
    np.testing.assert_array_equal(np.diff(ids), tokens[:, 1:] == packing.BOUNDARY[0])


def test_the_balancing_loss_is_1_for_an_even_router_and_pushes_back_a_lopsided_one():
    x, even = np.eye(4, dtype="float32")[None], 9 * (np.eye(4) + np.roll(np.eye(4), 1, 1))
    assert mixtral.route(x, even)[2] == pytest.approx(1)
    lopsided = np.float32([[3, 2, 0, 0]] * 4)
    loss, gradient = jax.value_and_grad(lambda w: mixtral.route(x, w)[2])(lopsided)
    assert loss > 1.8
    np.testing.assert_array_equal(np.sign(gradient), [[1, 1, -1, -1]] * 4)


@pytest.mark.parametrize(
    ("ours", "plain", "verdict"),
    [
        ([5.5, 5.0, 4.51], [5.5, 5.0, 4.5], "falls, and follows"),
        ([5.5, 5.1, 4.5], [5.5, 5.0, 4.5], "falls, and DEPARTS"),
        ([5.5, 5.5, 5.4], [5.5, 5.5, 5.4], "DOES NOT FALL, and follows"),
        ([5.5, 5.0, np.nan], [5.5, 5.0, 4.5], "DOES NOT FALL, and DEPARTS"),
    ],
)
def test_a_run_passes_only_if_its_loss_falls_and_follows(ours, plain, verdict, capsys):
    assert pretrain.passes(np.transpose([ours, plain]), 0.01) == verdict.islower()
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "passes"), [(1.01, True), (0.5, False), (np.nan, False)])
def test_one_wrong_gradient_fails_a_run_however_small_it_is(factor, passes):
    plain = {"large": np.ones(9), "small": np.full(2, 1e-6)}
    gap = pretrain.worst_gap(plain | {"small": plain["small"] * factor}, plain)
    assert pretrain.passes([[5.5, 5.5], [4.5, 4.5]], gap) == passes


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ("--mesh 3 1 1", "--mesh 3 1 1 must multiply to"),
        ("--mesh 1 2 2 --length 9", "--length must be a multiple of 2, got 9"),
        ("--mesh 2 1 2 --rows 6", "--rows must be a multiple of 4, got 6"),
        ("--mesh 1 1 4 --experts 6", "--experts must be a multiple of 4, got 6"),
        ("--width 96", "--width must be a multiple of 64, got 96"),
    ],
)
def test_sizes_that_cannot_be_split_are_refused(arguments, fault):
    options = pretrain.make_parser().parse_args(f"{arguments} --implementation xla".split())
    assert any(fault in x for x in pretrain.settle(options))


@pytest.mark.parametrize(("text", "fault"), [(None, "cannot read"), ("\n\n \n", "no text")])
def test_a_missing_or_empty_file_is_refused(text, fault, tmp_path, monkeypatch, capsys):
    if text:
        (tmp_path / "book").write_text(text)
    monkeypatch.setattr(sys, "argv", ["pretrain", str(tmp_path / "book")])
    with pytest.raises(SystemExit):
        pretrain.main()
    assert fault in capsys.readouterr().err
