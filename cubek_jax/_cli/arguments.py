"""Parses the kinds of argument that several commands take."""

import argparse
import contextlib

from cubek_jax._arch import DEVICES, device_named


def add_device(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument("--device", type=_device_name, choices=DEVICES, help=summary)


def _device_name(text: str) -> str:
    try:
        return device_named(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_integer(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 86_400:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")
