"""`wam bench NAME`: prints a benchmark's figures as JSON."""

import argparse
import importlib
import json
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import product
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.pipeline.bench import SPEED_BENCHMARKS

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam bench` to `parser`."""
    parser.add_argument("name", choices=SPEED_BENCHMARKS, help="`wam bench NAME --help` lists its options")
    parser.add_argument("options", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    # What follows the name is the benchmark's to parse, which intermixed parsing does not allow.
    parser.parse_intermixed_args = parser.parse_args  # type: ignore[method-assign]


def run(args: argparse.Namespace) -> int:
    """Runs `wam bench` with the parsed `args`, and returns its exit status."""
    benchmark = importlib.import_module(f"wamkit.pipeline.bench.{args.name}")
    parser = argparse.ArgumentParser(prog=f"wam bench {args.name}", description=benchmark.__doc__, allow_abbrev=False)
    benchmark.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="the output is JSON with or without it")
    parser.add_argument(
        "--each",
        action="append",
        type=_choices,
        metavar="NAME=A,B",
        help="run for each value of an option or setting, such as batch=1,8; given again, for each combination",
    )
    options = parser.parse_intermixed_args(args.options)
    if not options.each:
        print(json.dumps(_figures(benchmark.run, options), indent=1))
        return 0
    cases = [_run_case(name, benchmark.run, case) for name, case in _parse_cases(parser, args.options, options).items()]
    print(json.dumps({"cases": cases}, indent=1))
    return int(any("error" in case for case in cases))


def _parse_cases(
    parser: argparse.ArgumentParser, words: list[str], options: argparse.Namespace
) -> dict[str, argparse.Namespace]:
    """Parses every combination of `--each` at the start, so that a slip in the last does not show after an hour."""
    if getattr(options, "trace", None):
        raise UserError("--trace writes one case; leave out --each")
    first_case = [choices[0] for choices in options.each]
    names = [_option_name(word) for word in first_case]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"--each names {twice[0]} twice; give its values together, as in {twice[0]}=A,B")
    _, unknown = parser.parse_known_intermixed_args([*words, *first_case])
    if unknown:
        name = _option_name(unknown[0])
        raise UserError(f"--each {name}: there is no such option; write a setting in full, such as model.paradigm")
    return {" ".join(case): parser.parse_intermixed_args([*words, *case]) for case in product(*options.each)}


def _option_name(word: str) -> str:
    return word.removeprefix("--").partition("=")[0]


def _choices(text: str) -> list[str]:
    name, equals, values = text.partition("=")
    if not (name and equals and values):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=A,B, such as batch=1,8 or train.precision=bf16,fp8")
    return [f"{name}={value}" if "." in name else f"--{name}={value}" for value in values.split(",")]


def _figures(work: Callable[[Any], dict[str, Any]], options: argparse.Namespace) -> dict[str, Any]:
    with redirect_stdout(sys.stderr):  # DeepSpeed, which other libraries import, logs to stdout.
        return work(options)


def _run_case(name: str, work: Callable[[Any], dict[str, Any]], options: argparse.Namespace) -> dict[str, Any]:
    """A batch that does not fit must not lose the figures of those that do."""
    try:
        figures = _figures(work, options)
    except UserError as error:
        figures = {"error": str(error)}
    log.info("%s: %s", name, json.dumps(figures))
    return {"case": name} | figures
