"""`wam inspect URL`: describes a source, shard set, run or model."""

import argparse
import json
import sys
from typing import Any

from ruamel.yaml import YAML

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.launchers.commands.arguments import add_settings, positionals_of, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "URL")
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing left out")
    parser.add_argument("--verify", action="store_true", help="read all of a shard set or source, and check it")
    parser.add_argument("--draw", metavar="FILE.png", help="draw a window of a shard set as the model sees it")
    parser.add_argument("--window", type=int, metavar="N", help="the window to draw, from 0 (default: 0)")


def run(args: argparse.Namespace) -> None:
    if len(urls := positionals_of(args)) != 1:
        raise UserError("give one URL: a source, shard set, run or model")
    if args.window is not None and not args.draw:
        raise UserError("--window needs --draw FILE.png")
    if args.draw and not args.draw.lower().endswith(".png"):
        raise UserError(f"--draw writes a picture, so {args.draw} should end in .png")
    url, settings = urls[0], settings_of(args)

    def has(name: str) -> bool:
        return storage.exists(storage.join(url, name))

    def has_ours(name: str) -> bool:
        # A dataset may hold a file of the same name.
        return has(name) and b'"wamkit-' in storage.read_bytes(storage.join(url, name))

    if (has("settings.json") and has("parts")) or (has("manifest.json") and has("index")):
        _inspect_shards(url, settings, args)
        return
    is_run, is_model = has_ours("run.json") or has_ours("manifest.json"), has_ours("config.json")
    if args.draw or (args.verify and (is_run or is_model)):
        option = "--draw" if args.draw else "--verify"
        raise UserError(
            f"{option} is for the output of `wam prepare`{'' if args.draw else ' or a source'}, which {url} is not"
        )
    if is_run:
        from wamkit.checkpoints.store import describe_run, read_checkpoint

        # One checkpoint is described by its run.
        _print({"kind": "run", **describe_run(url if has("run.json") else read_checkpoint(url).run_dir)}, args.json)
    elif is_model:
        from wamkit.checkpoints.folder import describe_model

        _print({"kind": "model", **describe_model(url)}, args.json)
    else:
        from wamkit.data_prep.sources import describe_source

        found = describe_source(url, settings.prepare, args.verify)
        _print({"kind": "source", **found}, args.json)
        if args.verify and any(dataset["problems"] for dataset in found.get("datasets", [found])):
            raise UserError(f"{url} has the problems listed above")


def _inspect_shards(url: str, settings: Settings, args: argparse.Namespace) -> None:
    from wamkit.data_prep.encoders import TINY
    from wamkit.data_prep.shards import ShardSet
    from wamkit.data_prep.shards.draw import draw_window
    from wamkit.data_prep.shards.summary import summarize, summary_lines
    from wamkit.data_prep.shards.verify import find_damage

    shards = ShardSet(url, reading=settings.data)
    if args.verify and (damage := find_damage(shards)):
        if args.json:
            _print({"kind": "shards", "verified": False, "damage": damage}, as_json=True)
        raise UserError("\n".join([*damage, "restore these from a copy, or prepare the sources into a new folder"]))
    summary = summarize(shards, settings.data.task_block)
    lines = list(summary_lines(summary))
    if args.verify:
        summary["verified"] = True
        lines.append("\nEvery checksum is right.")
    if args.draw:
        folder = None if settings.prepare.encoders == TINY else settings.prepare.encoders
        window = summary["window"] = draw_window(shards, args.window or 0, args.draw, folder)
        place = f"{window['source']}, episode {window['episode']}, frame {window['frame']}"
        lines.append(f"\n{args.draw} shows {place}: {window['instruction']!r}")
    if args.json:
        _print(summary, as_json=True)
    else:
        print("\n".join(lines))


def _print(description: dict[str, Any], as_json: bool) -> None:
    text = json.dumps(description, indent=1, ensure_ascii=False)
    if as_json:
        print(text)
    else:
        yaml = YAML(typ="safe", pure=True)
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.dump(json.loads(text), sys.stdout)
