"""`wam inspect URL`: describes a source, shard set, run or model."""

import argparse
import json
import sys
from typing import Any

from ruamel.yaml import YAML

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.launchers.commands.arguments import add_settings, positionals_of, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam inspect` to `parser`."""
    add_settings(parser, "URL")
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing left out")
    parser.add_argument("--verify", action="store_true", help="read all of a shard set or source, and check it")
    parser.add_argument("--draw", metavar="FILE.png", help="draw a window of a shard set as the model sees it")
    parser.add_argument("--window", type=int, metavar="N", help="the window to draw, from 0 (default: 0)")


def run(args: argparse.Namespace) -> None:
    """Runs `wam inspect` with the parsed `args`."""
    urls = positionals_of(args)
    if len(urls) != 1:
        raise UserError("give one URL: a source, shard set, run or model")
    if args.window is not None and not args.draw:
        raise UserError("--window needs --draw FILE.png")
    if args.draw and not args.draw.lower().endswith(".png"):
        raise UserError(f"--draw writes a picture, so {args.draw} should end in .png")
    url = urls[0]
    settings = settings_of(args)
    from wamkit.launchers.workflows.inspection import describe, kind_of

    kind = kind_of(url)
    if kind == "shards":
        _print_shards(url, settings, args)
        return
    if args.draw:
        raise UserError(f"--draw is for the output of `wam prepare`, which {url} is not")
    description = describe(url, kind, settings, args.verify)
    _print(description, args.json)
    if args.verify and any(dataset["problems"] for dataset in description.get("datasets", [description])):
        raise UserError(f"{url} has the problems listed above")


def _print_shards(url: str, settings: Settings, args: argparse.Namespace) -> None:
    from wamkit.data_prep.shards.summary import summary_lines
    from wamkit.launchers.workflows.inspection import DamagedShards, describe_shards

    try:
        summary = describe_shards(url, settings, args.verify, args.draw, args.window or 0)
    except DamagedShards as error:
        if args.json:
            _print({"kind": "shards", "verified": False, "damage": error.damage}, as_json=True)
        raise
    if args.json:
        _print(summary, as_json=True)
        return
    if "robots" in summary:
        for name, robot in summary["robots"].items():
            print(f"Robot {name}:", *summary_lines(robot), "", sep="\n")
    else:
        print("\n".join(summary_lines(summary)))
    if args.verify:
        print("\nEvery checksum is right.")
    if args.draw:
        window = summary["window"]
        place = f"{window['source']}, episode {window['episode']}, frame {window['frame']}"
        print(f"\n{args.draw} shows {place}: {window['instruction']!r}")


def _print(description: dict[str, Any], as_json: bool) -> None:
    text = json.dumps(description, indent=1, ensure_ascii=False)
    if as_json:
        print(text)
    else:
        yaml = YAML(typ="safe", pure=True)
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.dump(json.loads(text), sys.stdout)
