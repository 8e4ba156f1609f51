"""The `shardparam` command. It exits with 0 on success, 1 on a failure and 2 on a wrong command line."""

import argparse
import contextlib
import math
import os
import re
import sys
from typing import Any

import shardparam
from shardparam.base.errors import CheckpointError
from shardparam.runtime import job


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks")
    return int(text)


def _integers(text: str) -> tuple[Any, ...]:
    """Such as `8,12`, `(8, 12)` or `1+0,-1`, where `+` nests."""
    try:
        entries = [tuple(map(int, item.split("+"))) for item in text.strip("()[] ").split(",") if item.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of integers, such as 8,12 (nest axes with +: 1+0,-1)"
        ) from None
    return tuple(entry if len(entry) > 1 else entry[0] for entry in entries)


def _times(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _renaming(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW, such as transformer.=model.")
    return old, new


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a tolerance, such as 1e-6")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardparam", description="Sharded model parameters for NumPy and MPI.")
    parser.add_argument("--version", action="version", version=f"shardparam {shardparam.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    run = command("run", "run a script on several ranks")
    run.add_argument("-n", "-np", "--ranks", type=_count, required=True, metavar="N", help="the number of ranks")
    where = run.add_mutually_exclusive_group()
    where.add_argument("--simulate", action="store_true", help="run the ranks in this process, with no MPI")
    where.add_argument("--hostfile", metavar="FILE", help="run on the hosts in this file: lines such as node1:4")
    run.add_argument("--ranks-per-host", type=_count, metavar="N", help="with --simulate: place so many on each host")
    run.add_argument("--mpi-arg", action="append", default=[], metavar="ARG", help="pass to mpiexec: --mpi-arg=-l")
    run.add_argument("--restarts", type=_times, default=0, metavar="N", help="start a failed job again, up to N times")
    run.add_argument("--profile", action="store_true", help="end with a table of each rank's time, traffic and memory")
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module's name, as for python -m")
    run.add_argument("script", nargs=argparse.PARSER, help="the script and its arguments")
    command("doctor", "check the MPI, the launcher, the cores and shared memory")
    inspect = command("inspect", "list the tensors of a checkpoint, a safetensors file or a model folder")
    inspect.add_argument("path")
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")
    command("verify", "check every file of a checkpoint").add_argument("path")
    merge = command("merge", "join a checkpoint into one safetensors file, or a Hugging Face folder")
    merge.add_argument("path")
    merge.add_argument("out", help="a file name that ends in .safetensors, or else a folder")
    merge.add_argument("--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="per file of a folder (5GB)")
    merge.add_argument("--with-optimizer", action="store_true", help="include optimizer state")
    merge.add_argument("--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="for the float weights")
    merge.add_argument(
        "--rename",
        type=_renaming,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="replace whole parts of names, between dots; several apply in order",
    )
    merge.add_argument("--config-from", metavar="FOLDER", help="copy this Hugging Face model's config and tokenizer")
    diff = command("diff", "compare the names, shapes and values of two checkpoints; exit with 1 if they differ")
    diff.add_argument("first")
    diff.add_argument("second")
    diff.add_argument("--atol", type=_tolerance, default=0.0, metavar="X", help="how far values may lie apart (0)")
    diff.add_argument("--without-optimizer", action="store_true", help="leave out optimizer state")
    layout = command("layout", "draw which ranks hold which block")
    layout.add_argument("--shape", type=_integers, required=True, help="such as 8,12")
    layout.add_argument("--dev-mat", type=_integers, required=True, help="such as 2,3")
    layout.add_argument(
        "--tensor-map",
        type=_integers,
        required=True,
        help="per dim, an axis counted from the right, or -1 for none: 1,0 or -1,0; + nests axes: 1+0,-1",
    )
    return parser


def _dispatch(args: argparse.Namespace) -> int:
    if args.command == "run":
        from shardparam.cli.run import run

        if args.ranks_per_host and not args.simulate:
            _parser().error("--ranks-per-host needs --simulate; real ranks are placed by --hostfile")
        if args.profile and args.simulate:
            _parser().error("--profile needs real ranks; simulated ones take turns, so their times mean little")
        return run(args)
    if args.command == "doctor":
        from shardparam.cli.doctor import doctor

        return doctor()
    if args.command == "merge" and args.config_from and args.out.endswith(".safetensors"):
        _parser().error("--config-from makes a model's folder, so give a folder to merge to")
    if args.command != "layout":
        from shardparam.cli import checkpoints

        return getattr(checkpoints, args.command)(args)
    from rich.console import Console

    try:
        picture = shardparam.draw(shardparam.Layout(args.dev_mat, args.tensor_map), args.shape)
    except ValueError as error:
        _parser().error(str(error))
    Console().print(picture, soft_wrap=True)
    return 0


def main(argv: list[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["layout"] and "--tensor-map" in words[:-1]:  # argparse would take -1,0 for an option
        at = words.index("--tensor-map")
        words[at : at + 2] = [f"--tensor-map={words[at + 1]}"]
    args = _parser().parse_args(words)
    if argv is None:  # the command joins no job, but a rank that calls this function is still in its own
        job.release()
    try:
        return _dispatch(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except CheckpointError as error:
        if args.command == "run":
            raise
        if args.command == "diff":  # where 1 means that they differ
            print(f"shardparam: {error}", file=sys.stderr)
            return 2
        sys.exit(f"shardparam: {error}")
