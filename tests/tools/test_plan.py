"""`cubek-jax plan` plans every public operation, for every described GPU, with no GPU."""

import inspect
import shlex
from unittest import mock

import pytest

import cubek_jax as ck
from cubek_jax._arch import DEVICES
from cubek_jax._cli.arguments import PLAN_HELP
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
    "dot_general": "bf16[4,512,128] bf16[4,256,128] (((2,),(2,)),((0,),(0,)))",
    "einsum": "bmk,bkn->bmn bf16[4,512,128] bf16[4,128,256]",
    "ragged_dot": "1024 256 512 4",
    "mixture_of_experts": "512 256 128 4 2",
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
    usual = getattr(ck, name)
    with mock.patch.object(ck, name, autospec=True, side_effect=usual) as operation:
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
        ("linear bf16[8,512] f8_e4m3fn[512,256] weight_scale=f32[256] --gradients", ["quantised"]),
        ("attention f16[2,1,4,64] f16[8,16,2,64] f16[8,16,2,64] page_table=int32[2,4]", ["page"]),
        ("attention 1 512 4 64 dropout_rate=0.1 dropout_rng=key[] --gradients", ["dropout"]),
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


def test_the_examples_in_the_help_work(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--help"])
    text = capsys.readouterr().out
    assert all(name in text for name in OPERATIONS)
    examples = [x for x in map(shlex.split, PLAN_HELP.splitlines()) if "cubek-jax" in x]
    assert [main(example[1:]) for example in examples] == [0, 0, 0]
    assert capsys.readouterr().out.count("choice:") == 3


OPTIONS = {
    "attention 2 512 4 64": "--causal, --keys 256, --key-heads 2, local_window_size=(127,0), "
    "bias=bf16[1,4,512,512], mask=bool[2,1,512,512], key_value_seq_lengths=int32[2], "
    "segment_ids=int32[2,512], sinks=f32[4], logits_soft_cap=30, --dtype float16",
    "matmul 512 256 1024": "--batch 3, preferred_element_type=float32",
    "linear 512 256 1024": "bias=bf16[256], activation=gelu",
    "softmax 8 512 512": "where=Causal(), where=bool[512,512], --axis 1, --op log_softmax",
    "scale_and_mask 8 512 512": "mask=Causal(), mask=Window(7,0), mask=Window(9,0)",
    "sum 8 512 512": "--axis 0, axis=None, axis=(0,2)",
}


@pytest.mark.parametrize("command", OPTIONS)
def test_each_option_changes_the_problem(command, capsys):
    options = ["", *OPTIONS[command].split(", ")]
    assert len({plan(f"{command} {option}", capsys) for option in options}) == len(options)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("is_causal=false", ""),
        ("--keys 256 is_causal=true", "is_causal=True --keys 256"),
        ("segment_ids=i32[2,512]", "segment_ids=int32[2,512]"),
    ],
)
def test_two_spellings_give_one_plan(one, other, capsys):
    assert len({plan(f"attention 2 512 4 64 {x}", capsys) for x in (one, other)}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reduce 8 --axis 3", "axis 3"),
        ("attention 1 8 3 8 --key-heads 2", "heads"),
        ("attention 1 8 1", "takes BATCH QUERIES HEADS DIM, got 1 8 1"),
        ("matmul 8 0 8", "'0' is not a positive integer"),
        ("matmul 8 8 8 --op sum", "--op names"),
        ("softmax 8 8 --op sum", "--op names"),
        ("sum f32[8] --dtype float16", "--dtype goes with sizes"),
        ("attention 1 8 1 8 query_offset=99999999999999", "99999999999999"),
        ("einsum 8 8", "takes no sizes"),
        ("einsum mk,kn->mn bf16[8,16] bf16[32,8]", "does not match"),
        ("sum 8 8 --keys 2", "unexpected keyword argument 'keys'"),
        ("sum bf61[8]", "not understood"),
        ("sum 8 8 out=1", "out"),
        ("sum 8x8", "must be an array"),
        ("sum axis=1", "missing 1 required positional argument"),
        ("linear 8 64 128 activation=glue", "glue"),
        ("argmax 8 8 --gradients", "--gradients needs floats"),
    ],
)
def test_a_bad_call_is_refused_without_a_traceback(arguments, message, capsys):
    assert main(["plan", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
