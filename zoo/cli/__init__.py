"""The `zoo` command: one module a subcommand, imported only when it runs."""

import ast
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from zoo.errors import UserError, unknown_name

COMMANDS = ("train", "eval", "predict", "generate", "export", "bench", "doctor")
_HELP = {"-h", "--help"}
_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Lower data.batch_size (in training, raise "
    "trainer.accumulate_grad_batches to match) or data.image_size, set data.cache_gb=0, "
    "or use precision=bf16."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `zoo COMMAND key=value ...` and return its exit status."""
    command, *args = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in _HELP:
            print(_overview())
        elif command not in COMMANDS:
            raise unknown_name("command", command, COMMANDS)
        elif _HELP.intersection(args):
            print(_help(command))
        else:
            _show_messages()
            import_module(f"zoo.cli.{command}").main(args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return 130
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        print(f"error: {_OUT_OF_MEMORY}", file=sys.stderr)
        return 1
    return 0


def _help(command: str) -> str:
    # Parsed and not imported, since the commands import torch.
    source = Path(__file__).with_name(f"{command}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)) or command


def _overview() -> str:
    rows = "\n".join(f"  {name:<10}{_help(name).splitlines()[0]}" for name in COMMANDS)
    return f"usage: zoo COMMAND [key=value ...]\n\n{rows}\n\n`zoo COMMAND --help` lists its keys."


class _Console(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, around any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def _show_messages() -> None:
    logger = logging.getLogger("zoo")
    if not logger.handlers:
        logger.addHandler(_Console())
    logger.setLevel(logging.INFO)
