"""Parses the kinds of argument that several commands take."""

import argparse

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
