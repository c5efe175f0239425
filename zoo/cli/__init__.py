"""The `zoo` command: one module a subcommand, imported only once its keys have been checked."""

import ast
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from zoo.cli.console import announce, show_messages, version
from zoo.errors import UserError, unknown_name

COMMANDS = ("train", "eval", "predict", "generate", "export", "bench", "doctor")
_HELP = {"-h", "--help"}
_COMPLETION = ("-sc", "--shell-completion")
_QUERIES = (*_COMPLETION, "--cfg", "--info", "--hydra-help")
_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Lower data.batch_size (in training, raise "
    "trainer.accumulate_grad_batches to match) or data.image_size, set data.cache_gb=0, "
    "or use precision=bf16."
)
_OUT_OF_HOST_MEMORY = (
    "This machine ran out of memory. Lower data.batch_size, or for pictures data.image_size or "
    "data.cache_gb, or for text data.max_vocabulary."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `zoo COMMAND key=value ...` and return its exit status."""
    command, *args = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        show_messages()
        _dispatch(command, args)
        sys.stdout.flush()
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone. Python would complain again as it flushes the streams at exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except Exception as error:
        if (cause := explain(error)) is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"error: {cause}", file=sys.stderr)
        return 1
    return 0


def explain(error: Exception) -> str | None:
    """One line for an error that the user can mend, and None for any other."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    if isinstance(error, UnicodeEncodeError) and "surrogates" in error.reason:
        return f"The name {error.object[:200]!a} is not UTF-8. Rename it."
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return _OUT_OF_HOST_MEMORY
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        if isinstance(error, sys.modules["torch"].OutOfMemoryError):
            return _OUT_OF_MEMORY
        if str(error).startswith("DataLoader worker"):
            return f"{str(error).splitlines()[0].strip()} If memory ran out, use fewer workers."
    return None


def _dispatch(command: str, args: list[str]) -> None:
    if command in _COMPLETION:
        return _complete(args)
    if "--version" in (command, *args):
        return print(version())
    if command in _HELP:
        return print(_overview())
    if command not in COMMANDS:
        raise unknown_name("command", command, COMMANDS)
    if _HELP.intersection(args):
        return print(_help(command))
    if not any(arg.startswith(_QUERIES) for arg in args):
        announce(command)
    if command == "train" or args[:1] == ["pipeline"]:
        # With CUDA's 8 work queues, one in a few of nvJPEG's kernels waits behind a whole step.
        # An evaluation is better off without more, which take half a second to open.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if command == "bench":
        if sys.platform == "win32":
            raise UserError("`zoo bench` needs Linux, which WSL provides.")
        return import_module("zoo.cli.bench").main(args)
    import_module("zoo.cli.app").launch(command, args)


def _complete(args: list[str]) -> None:
    """Hydra's shell functions know nothing of subcommands, so take ours out of their line."""
    command = "train"
    if any(arg.startswith("query=") for arg in args):
        program, _, rest = os.environ.get("COMP_LINE", "").lstrip().partition(" ")
        command, space, rest = rest.lstrip().partition(" ")
        if not space or command not in COMMANDS:
            return print(*(name for name in COMMANDS if name.startswith(command)))
        os.environ["COMP_LINE"] = f"{program} {rest}"
        folders = map(os.path.expanduser, re.findall(r"(?:--config-dir|-cd)[ =](\S+) ", rest))
        args = [*args, *(f"--config-dir={path}" for path in folders if os.path.isdir(path))]
    import_module("zoo.cli.app").launch(command, ["--shell-completion", *args])


def _help(command: str) -> str:
    # Parsed and not imported, since the commands import torch.
    source = Path(__file__).with_name(f"{command}.py").read_text(encoding="utf-8")
    text = ast.get_docstring(ast.parse(source)) or command
    if command != "train":
        return text
    options = import_module("zoo.cli.keys").group_options
    lists = {
        "Models": [*options("model"), "torchvision/NAME", "timm/NAME", "your.module.function"],
        "Experiments": options("experiment"),
    }
    lines = (f"{title}: {', '.join(names)}" for title, names in lists.items())
    return "\n".join([text, "", *(textwrap.fill(s, 100, subsequent_indent="  ") for s in lines)])


def _overview() -> str:
    rows = "\n".join(f"  {name:<10}{_help(name).splitlines()[0]}" for name in COMMANDS)
    return f"usage: zoo COMMAND [key=value ...]\n\n{rows}\n\n`zoo COMMAND --help` lists its keys."
