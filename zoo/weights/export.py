"""Write a trained model in a format that needs none of our kernels, and check what was written."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.models.qrnn import QRNNLanguageModel
from zoo.models.qrnn_classifier import QRNNClassifier
from zoo.ops import kernels
from zoo.weights import hub, portable, timm
from zoo.weights.checkpoint import replacing
from zoo.weights.create import restore
from zoo.weights.files import CHECKSUM, checksum, read_json
from zoo.weights.networks import first_line
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights

FORMATS = ("onnx", "pt2", "safetensors")
TOLERANCE = 1e-3

# torch.export takes a batch of one for a constant. The checks use other sizes than the trace.
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)

Runner = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class _Interface:
    """A model as a function from tensors to tensors. `inputs` maps each name to its batch axis."""

    module: nn.Module
    inputs: dict[str, int]
    outputs: list[str]
    example: Callable[[int], tuple[Tensor, ...]]

    def dynamic_shapes(self, dim: object) -> tuple:
        shapes = tuple({axis: dim} for axis in self.inputs.values())
        return (shapes,) if isinstance(self.module, _FlatState) else shapes


class _FlatState(nn.Module):
    def __init__(self, model: QRNNLanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        logits, state = self.model(inputs[0], inputs[1:])
        return logits, *state


def check_installed(format: str) -> None:
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX export needs its extra: pip install onnx onnxruntime onnxscript.")


def export(model: nn.Module, weights: Weights, format: str, file: Path, steps: int = 1) -> float:
    """Write `model`, which is on the CPU and which `weights` describes, to `file`.

    The file appears only after its bytes have been loaded again and run. Returns the largest
    relative difference from the model's own outputs. `steps` is a language model's tokens a call.
    """
    if isinstance(model, QRNNClassifier) and format != "safetensors":
        raise UserError(f"A trace to {format} would fix the texts' length. Use format=safetensors.")
    check_installed(format)
    with kernels("reference"), torch.no_grad():
        interface = _interface(model.eval(), weights, steps)
        with _quiet(), _untraceable_is_an_error(format):
            if format == "onnx":
                content, runner = _to_onnx(interface, weights)
            elif format == "pt2":
                content, runner = _to_pt2(interface, weights)
            else:
                content, runner = _to_safetensors(model, weights, file, steps)
        difference = _difference(interface, runner)
    if not difference <= TOLERANCE:
        raise UserError(
            f"The {format} export differs from the model by {difference:.1e}, over the limit of "
            f"{TOLERANCE:.0e}, so nothing was written. Try another format."
        )
    with replacing(file) as stream:
        stream.write(content)
    return difference


def write_timm_config(weights: Weights, file: Path) -> Path | None:
    """Write timm's `config.json` beside a safetensors export, if timm has the network.

    A config there that describes something else stays, and ours takes the export's name.
    """
    path, mark = file.with_name(hub.CONFIG_FILE), {"file": file.name}
    if path.exists() and not _is_marked(path, mark):
        path = file.with_suffix(f".{hub.CONFIG_FILE}")
    if (config := timm.describe(weights)) is None:
        if _is_marked(path, mark):
            path.unlink()  # It describes the export that this one replaced.
        return None
    with replacing(path) as stream:
        stream.write(f"{json.dumps(config | {portable.KEY: mark}, indent=2)}\n".encode())
    return path


def _is_marked(path: Path, mark: object) -> bool:
    try:
        config = read_json(path)
    except UserError:
        return False
    return isinstance(config, dict) and config.get(portable.KEY) == mark


def _interface(model: nn.Module, weights: Weights, steps: int) -> _Interface:
    generator = torch.Generator().manual_seed(0)
    if isinstance(model, QRNNLanguageModel):

        def tokens_and_state(batch: int) -> tuple[Tensor, ...]:
            tokens = torch.randint(
                model.encoder.num_embeddings, (steps, batch), generator=generator
            )
            state = [s.uniform_(-1, 1, generator=generator) for s in model.initial_state(batch)]
            return tokens, *state

        axes = {f"state_{i}": s.ndim - 2 for i, s in enumerate(model.initial_state(1))}
        outputs = ["logits", *(f"next_{name}" for name in axes)]
        return _Interface(
            _FlatState(model).eval(), {"tokens": 1, **axes}, outputs, tokens_and_state
        )

    if isinstance(model, QRNNClassifier):

        def texts(batch: int) -> tuple[Tensor, ...]:
            return (torch.randint(len(model.encoder.weight), (batch, 8), generator=generator),)

        return _Interface(model, {"tokens": 0}, ["logits"], texts)

    preprocessing = weights.preprocessing or Preprocessing()
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]

    def images(batch: int) -> tuple[Tensor, ...]:
        pixels = torch.rand(batch, 3, *preprocessing.shape, generator=generator)
        return ((pixels - mean) / std,)

    return _Interface(
        model, {"images": 0}, ["values" if weights.task == "regression" else "logits"], images
    )


def _to_onnx(interface: _Interface, weights: Weights) -> tuple[bytes, Runner]:
    import onnxruntime

    program = torch.onnx.export(
        interface.module,
        interface.example(_TRACED_BATCH),
        input_names=list(interface.inputs),
        output_names=interface.outputs,
        dynamic_shapes=interface.dynamic_shapes("batch"),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props[portable.KEY] = portable.describe(weights)
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: x.numpy() for name, x in zip(interface.inputs, inputs, strict=True)}
        return [torch.from_numpy(y) for y in session.run(interface.outputs, feed)]

    return content, run


def _to_pt2(interface: _Interface, weights: Weights) -> tuple[bytes, Runner]:
    program = torch.export.export(
        interface.module,
        interface.example(_TRACED_BATCH),
        dynamic_shapes=interface.dynamic_shapes(torch.export.Dim.DYNAMIC),
    )
    stream = io.BytesIO()
    torch.export.save(program, stream, extra_files={portable.KEY: portable.describe(weights)})
    content = stream.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


def _to_safetensors(
    model: nn.Module, weights: Weights, file: Path, steps: int
) -> tuple[bytes, Runner]:
    # Copies, because the format refuses tied tensors.
    state = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in model.state_dict().items()
    }
    description = portable.describe(weights)
    metadata = {"format": "pt", portable.KEY: description}
    content = safetensors.torch.save(state, metadata | {CHECKSUM: checksum(state, metadata)})
    reread = portable.restore(description, safetensors.torch.load(content), file)
    return content, _interface(restore(reread)[0], reread, steps).module


def _difference(interface: _Interface, runner: Runner) -> float:
    differences = []
    for batch in _CHECKED_BATCHES:
        inputs = interface.example(batch)
        pairs = zip(_as_list(interface.module(*inputs)), _as_list(runner(*inputs)), strict=True)
        for expected, actual in pairs:
            if not expected.isfinite().all():
                raise UserError("The model's own outputs are not finite: its weights are damaged.")
            if actual.shape != expected.shape:
                return float("inf")
            differences.append((actual - expected).norm() / expected.norm().clamp(min=1e-6))
    return float(torch.stack(differences).max())


def _as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


@contextmanager
def _untraceable_is_an_error(format: str) -> Iterator[None]:
    """Other people's networks may hold what an exporter cannot follow, and it raises any type."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if format == "safetensors":
            raise
        cause = error.__cause__ or error
        raise UserError(
            f"torch cannot export this network to {format}: {first_line(cause)}. "
            "format=safetensors needs no tracing."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporters' remarks on their own internals. The check is what judges the result."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
