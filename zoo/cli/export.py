"""Export a trained model to ONNX, torch.export or safetensors.

    zoo export ckpt=runs/first format=onnx
    zoo export model=resnet18 weights=pretrained out=resnet18.pt2

ckpt=PATH              a run folder or checkpoint
model=NAME weights=W   in place of ckpt: pretrained, hf:owner/name or a file
model.OPTION=VALUE     an option of the model, such as model.width=0.5
format=onnx            onnx, pt2 (torch.export) or safetensors
out=PATH               a folder or a file; by default the run folder, or else the current one
steps=1                tokens a call, for a language model
classes=[a,b]          the names of the outputs, or a file of them, in place of the weights' own
preprocessing.KEY=V    likewise size, resize, interpolation, antialias, mean, std, bgr, fit
trust=true             import the model that the checkpoint names by its import path

The file carries the class names or vocabulary and the preprocessing, and is written only if it
reproduces the model's outputs.
"""

import logging
import os
from dataclasses import replace
from pathlib import Path

from zoo.cli.config import Config
from zoo.cli.trained import load_trained, run_folder
from zoo.data.format_1.text import passages_of
from zoo.data.images.history import record_of
from zoo.errors import UserError, unknown_name
from zoo.training.folder import create
from zoo.weights.export import FORMATS, check_installed, export, write_timm_config
from zoo.weights.names import file_stem
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

_ALIASES = {"torch": "pt2", "torch.export": "pt2", "torch_export": "pt2"}


def run(config: Config) -> None:
    format, steps = _format(config), config["steps"]
    check_installed(format)
    model, weights = load_trained(config, as_is=True)
    weights.check_preprocessing()
    remake = passages_of if weights.task == "language" else record_of
    if not weights.samples and (record := remake(weights)):
        weights = replace(weights, samples=record.to_dict())
    file = _destination(config, weights, format)
    create(file.parent)
    log.info("Exporting %s from %s", weights.model, weights.source)
    difference = export(model, weights, format, file, steps)
    print(
        f"Wrote {file} ({file.stat().st_size / 1e6:.1f} MB). "
        f"Its outputs differ from the model's by {difference:.1e}."
    )
    if format == "safetensors" and (described := write_timm_config(weights, file)):
        print(f"Wrote {described}, which describes it to timm.")


def _named_format(out: str | None) -> str | None:
    suffix = Path(out or "").suffix[1:].lower()
    return suffix if suffix in FORMATS else None


def _format(config: Config) -> str:
    named = _named_format(config["out"])
    format = str(config["format"] or named or "onnx").lower()
    format = _ALIASES.get(format, format)
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    if named not in (None, format):
        raise UserError(f"out={config['out']} does not suit format={format}. End it in .{format}.")
    # A folder's name may hold a dot too, as in v1.2, but no suffix made of letters.
    out = str(config["out"] or "")
    if (
        not named
        and Path(out).suffix[1:].isalpha()
        and not (out.endswith("/") or Path(out).is_dir())
    ):
        raise UserError(
            f"out={out} looks like a file, and no format ends that way. "
            f"End it in .{', .'.join(FORMATS)}, or in / for a folder."
        )
    return format


def _destination(config: Config, weights: Weights, format: str) -> Path:
    if _named_format(config["out"]):
        file = Path(config["out"])
    elif folder := config["out"] or run_folder(weights):
        file = Path(folder, f"model.{format}")
    else:
        file = Path(f"{file_stem(weights.model)}.{format}")
    if file.is_dir():
        raise UserError(f"{file} is a folder. Choose another out=.")
    if file.exists() and os.path.exists(weights.source) and file.samefile(weights.source):
        raise UserError(f"{file} is the file being exported. Choose another out=.")
    return file
