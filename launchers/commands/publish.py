"""`wam publish DIR --repo OWNER/NAME`."""

import argparse

from wamkit.configs.system import storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam publish` to `parser`."""
    parser.add_argument("folder", metavar="DIR", help="a model folder")
    parser.add_argument("--repo", required=True, metavar="OWNER/NAME", help="made if it is not there")
    parser.add_argument("--public", action="store_true", help="let anyone read the repository, with all its history")
    parser.add_argument("--revision", metavar="BRANCH", help="made if it is not there (default: main)")
    parser.add_argument("--tag", help="a new tag for this model, such as v1")
    parser.add_argument("--results", action="append", default=[], metavar="FILE", help="an evaluation, for the card")
    parser.add_argument("--dry-run", action="store_true", help="list what would be sent; needs no token or network")


def run(args: argparse.Namespace) -> None:
    """Runs `wam publish` with the parsed `args`."""
    from wamkit.checkpoints.publish import Release, files_to_send, publish

    release = Release(**{name: vars(args)[name] for name in Release._fields})
    access = "public" if args.public else "private"
    if not args.dry_run:
        print(f"Published ({access}): {publish(release)}")
        return
    files = files_to_send(release)
    print(f"Would send to {args.repo} ({access}):")
    for name, content in files.items():
        size = len(content) if isinstance(content, bytes) else storage.size(content)
        print(f"{size:>15,}  {name}")
