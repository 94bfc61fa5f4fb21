"""`cubek-jax plan` plans every public operation, for every described GPU, with no GPU."""

import inspect
from unittest import mock

import pytest

import cubek_jax as ck
from cubek_jax._arch import DEVICES
from cubek_jax._cli.main import main

# Every public function that takes a strategy is an operation.
OPERATIONS = [
    name
    for name in ck.__all__
    if inspect.isfunction(getattr(ck, name))
    and "strategy" in inspect.signature(getattr(ck, name)).parameters
]
SIZES = {
    **dict.fromkeys(("matmul", "linear", "gated_linear", "linear_cross_entropy"), "512 256 1024"),
    "dot_general": "4x512x128 4x256x128 --contract 2 2 --batch 0 0",
    "einsum": "bmk,bkn->bmn 4x512x128 4x128x256",
    "ragged_dot": "1024 256 512 4",
    "dot_product_attention": "2 512 4 64",
}
WITHOUT_GRADIENTS = "any", "all", "argmax", "argmin"


def plan(arguments, capsys):
    code = main(["plan", *arguments.split()])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return printed.out


def command_for(name):
    return f"{name} {SIZES.get(name, '4096 1024')}"


@pytest.mark.always
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_public_operation_is_planned_under_its_own_name(name, capsys):
    with mock.patch.object(ck, name, wraps=getattr(ck, name)) as operation:
        forward = plan(command_for(name), capsys)
    assert operation.called
    assert "choice:" in forward
    if name not in WITHOUT_GRADIENTS:
        both = plan(f"{command_for(name)} --gradients", capsys)
        assert "choice:" in both or "plain XLA:" in both


@pytest.mark.parametrize("device", DEVICES)
def test_every_gpu_is_planned_for(device, capsys):
    for name in *SIZES, "rms_norm", "softmax", "sum", "scale_and_mask":
        text = plan(f"{command_for(name)} --device {device}", capsys)
        assert "choice:" in text, text
        assert f"Planned for {DEVICES[device]}" in text


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ("matmul 4096 4096 4096", ["choice:\n", "64x256x16", "runners-up:", "the limit is 192"]),
        ("matmul 64 64 64 --dtype float32 --precision highest --batch 2", ["register tile"]),
        ("matmul 512 512 512 --device a100", ['"auto" takes only the kernels that save memory']),
        ("linear 8 4096 4096 --weight-dtype int4 --group-size 128", ["quantised_matmul of"]),
        ("reduce 32 512 4095 --axis 1 --op argmax --device h200", ["argmax abc->ac", "the H200"]),
        ("softmax 4096 50257 --gradients", ["softmax_derivative of"]),
        ("attention 1 1 32 128 --keys 65536 --key-heads 8", ["splits 16", "shared memory"]),
        ("attention 1 512 4 64 --gradients", ["attention_gradient of"]),
        ("attention 1 8 1 512 --causal", ["plain XLA: the attention kernels take head dims"]),
    ],
)
def test_the_plan_names_the_choice_and_its_reasons(arguments, parts, capsys):
    text = plan(arguments, capsys)
    assert all(part in text for part in [*parts, "estimate"]), text


OPTIONS = {
    "attention 2 512 4 64": "--causal, --window 127 0, --bias, --mask, --lengths, --segments, "
    "--sinks, --soft-cap 30, --dropout 0.1, --page-size 16, --kv-dtype float8_e4m3fn",
    "linear 512 256 1024": "--bias, --activation gelu, --weight-dtype int8",
    "softmax 8 512 512": "--causal, --mask, --axis 1, --op log_softmax",
    "scale_and_mask 8 512 512": "--causal, --mask",
}


@pytest.mark.parametrize("command", OPTIONS)
def test_each_option_changes_the_problem(command, capsys):
    options = ["", *OPTIONS[command].split(", ")]
    assert len({plan(f"{command} {option}", capsys) for option in options}) == len(options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reduce 8 --axis 3", "axis 3"),
        ("attention 1 8 3 8 --key-heads 2", "heads"),
        ("attention 1 8 1 8 --keys 16 --segments", "as many keys as queries"),
        ("einsum mk,kn->mn 8x16 32x8", "does not match"),
        ("dot_general 8x16 32x8 --contract 1 0", "contracting dimensions"),
        ("linear 8 64 100 --weight-dtype int4 --group-size 32", "must divide k, which is 100"),
        ("linear 8 64 128 --group-size 32", "give --weight-dtype too"),
        ("softmax 8 8 --causal --mask", "not both"),
        ("argmax 8 8 --gradients", "--gradients needs floats"),
    ],
)
def test_a_bad_call_is_refused_without_a_traceback(arguments, message, capsys):
    assert main(["plan", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("matmul 8 0 8", "'0' is not a positive integer"), ("einsum mk->m 8,16", "such as 8x64x32")],
)
def test_a_malformed_size_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["plan", *arguments.split()])
    assert message in capsys.readouterr().err
