import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import zoo
from tests.cli.trained_runs import CLASSES, PREPROCESSING, make_text_run, save_run
from tests.weights.fakes import assert_same_logits, randomise, torchvision_model
from zoo.cli import main
from zoo.errors import UserError
from zoo.weights import export, portable
from zoo.weights.checkpoint import Checkpoint
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights
from zoo.weights.transform import Transform

pytestmark = pytest.mark.usefixtures("elsewhere")

WALKTHROUGH = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text("utf-8")
LABEL_PY = WALKTHROUGH.partition("```python")[2].partition("```")[0]


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime")


def assert_like_the_peer(run, logits, images):
    with torch.no_grad():
        expected = run.peer(images)
    assert (logits - expected).norm() < 1e-3 * expected.norm()


def test_onnx_takes_any_batch_and_carries_its_description(run, onnxruntime, monkeypatch, capsys):
    assert main(["export", f"ckpt={run.folder}"]) == 0
    session = onnxruntime.InferenceSession(run.folder / "model.onnx")
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    images = torch.randn(7, 3, 32, 32)
    (logits,) = session.run(None, {"images": images.numpy()})
    assert_like_the_peer(run, torch.from_numpy(logits), images)
    about = json.loads(session.get_modelmeta().custom_metadata_map["fusezoo"])
    assert (about["classes"], about["preprocessing"]) == (CLASSES, PREPROCESSING.to_dict())
    assert b"site-packages" not in (run.folder / "model.onnx").read_bytes()

    photos = [str(run.data / "test" / name / "0.png") for name in CLASSES]
    monkeypatch.setattr(sys, "argv", ["label.py", str(run.folder / "model.onnx"), *photos])
    capsys.readouterr()
    exec(LABEL_PY, {})
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == CLASSES


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_the_walkthroughs_script_sees_what_predict_sees(tmp_path, monkeypatch, capsys, fit):
    draw = np.random.default_rng(0)
    colours = Image.fromarray(draw.integers(0, 256, (50, 37, 4), np.uint8))
    pictures = [colours.convert(mode) for mode in ("RGB", "RGBA", "LA", "L", "P")]
    pictures.append(Image.fromarray(draw.integers(0, 65536, (41, 60), np.uint16)))
    paths = [str(tmp_path / f"{index}.png") for index in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    steps, inputs = replace(PREPROCESSING, fit=fit), []
    about = portable.describe(Weights("any", {}, "", preprocessing=steps, classes=["no", "yes"]))
    session = SimpleNamespace(
        get_modelmeta=lambda: SimpleNamespace(custom_metadata_map={"fusezoo": about}),
        run=lambda _, feed: inputs.append(feed["images"][0]) or [np.ones((1, 1))],
    )
    monkeypatch.setitem(
        sys.modules, "onnxruntime", SimpleNamespace(InferenceSession=lambda _: session)
    )
    monkeypatch.setattr(sys, "argv", ["label.py", "model.onnx", *paths])
    exec(LABEL_PY, {})
    assert capsys.readouterr().out.splitlines() == [f"{path}\tyes" for path in paths]
    for path, seen in zip(paths, inputs, strict=True):
        torch.testing.assert_close(torch.from_numpy(seen), Transform(steps)(path))
    about = json.dumps(json.loads(about) | {"task": "regression"})
    with pytest.raises(SystemExit, match="not tags or numbers"):
        exec(LABEL_PY, {})


@pytest.mark.parametrize(
    ("name", "options"), [("resnet18", {}), ("timm/test_vit", {"img_size": 32})]
)
def test_timm_and_torchvision_load_a_safetensors_export(tmp_path, name, options):
    timm = pytest.importorskip("timm", "1.0.16")
    options, frozen = {"num_classes": 3, **options}, name == "resnet18"
    state = randomise(zoo.create_model(name, **options)).state_dict()
    save_run(tmp_path, Checkpoint(name, options, frozen, state, {}, list("abc"), PREPROCESSING))
    assert main(["export", f"ckpt={tmp_path}", "format=safetensors", "out=shipped"]) == 0
    theirs = timm.create_model("local-dir:shipped", pretrained=True)
    assert_same_logits(theirs, zoo.load(tmp_path), 32)
    assert theirs.pretrained_cfg["label_names"] == list("abc")
    other = timm.create_model("local-dir:shipped", pretrained=True, num_classes=5, in_chans=1)
    assert other.eval()(torch.zeros(1, 1, 32, 32)).shape == (1, 5)
    picture = Image.effect_noise((61, 47), 60).convert("RGB")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    torch.testing.assert_close(transform(picture), Transform(PREPROCESSING)(picture))
    if name == "resnet18":
        peer = torchvision_model(name, num_classes=3)
        peer.load_state_dict(load_file("shipped/model.safetensors"))
        assert_same_logits(peer, theirs)


def test_a_folder_may_have_a_dot_in_its_name(run):
    for out in ("v1.2", "model.final/"):
        assert main(["export", f"ckpt={run.folder}", "format=safetensors", f"out={out}"]) == 0
        assert Path(out, "model.safetensors").is_file()


def test_another_config_is_not_overwritten(tmp_path):
    weights = Weights("resnet18", {}, "", {"num_classes": 2}, preprocessing=Preprocessing())
    files = [tmp_path / f"{stem}.safetensors" for stem in "aba"]
    names = [export.write_timm_config(weights, file).name for file in files]
    assert names == ["config.json", "b.config.json", "config.json"]
    assert export.write_timm_config(replace(weights, model="googlenet"), files[0]) is None
    padded = replace(weights, preprocessing=Preprocessing(fit="pad"))
    assert export.write_timm_config(padded, files[0]) is None
    assert [path.name for path in tmp_path.iterdir()] == ["b.config.json"]


def test_a_damaged_safetensors_export_is_refused(run):
    assert main(["export", f"ckpt={run.folder}", "out=a.safetensors"]) == 0
    content = Path("a.safetensors").read_bytes()
    for at in (len(content) // 2, content.index(b"mean") + 10):
        Path("b.safetensors").write_bytes(
            content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        )
        with pytest.raises(UserError, match="fails its checksum"):
            zoo.load("b.safetensors")


def test_a_users_network_needs_trust_and_may_not_trace(tmp_path, capsys):
    name, options = "tests.weights.own.branching", {"num_classes": 3}
    state = zoo.create_model(name, **options).state_dict()
    save_run(tmp_path, Checkpoint(name, options, False, state, {}, list("abc"), PREPROCESSING))
    for args, message in [([], "trust=true"), (["trust=true"], "cannot export this network")]:
        assert main(["export", f"ckpt={tmp_path}", "format=pt2", *args]) == 1
        assert message in capsys.readouterr().err
    assert main(["export", f"ckpt={tmp_path}", "format=safetensors", "trust=true"]) == 0
    with pytest.raises(UserError, match="trust=true"):
        zoo.load(tmp_path / "model.safetensors")


@pytest.mark.slow
def test_export_and_predict_import_no_lightning(run):
    script = (
        "import sys; from zoo.cli import main; ckpt, photos = sys.argv[1:]\n"
        "assert not main(['export', f'ckpt={ckpt}', 'out=a.safetensors'])\n"
        "assert not main(['predict', f'ckpt={ckpt}', f'input={photos}'])\n"
        "assert not sys.modules.keys() & {'lightning', 'pytorch_lightning'}"
    )
    subprocess.run([sys.executable, "-c", script, run.folder, run.data / "test"], check=True)


@pytest.mark.slow
def test_a_torch_export_needs_nothing_of_ours(run):
    assert main(["export", f"ckpt={run.folder}", "out=new/mine.pt2"]) == 0
    images = torch.randn(5, 3, 32, 32)
    torch.save(images, "images.pt")
    script = (
        "import sys, torch; sys.modules['zoo'] = None; about = {'fusezoo': ''}\n"
        "model = torch.export.load('new/mine.pt2', extra_files=about).module()\n"
        "torch.save((model(torch.load('images.pt')).detach(), about['fusezoo']), 'out.pt')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    logits, about = torch.load("out.pt")
    assert_like_the_peer(run, logits, images)
    assert json.loads(about)["classes"] == CLASSES


def test_safetensors_load_again_with_their_description(run, capsys):
    assert main(["export", f"ckpt={run.folder}", "format=safetensors", "out=shipped"]) == 0
    weights = read_weights(None, "shipped")
    assert (weights.classes, weights.preprocessing) == (CLASSES, PREPROCESSING)
    torch.testing.assert_close(weights.state_dict, dict(run.peer.state_dict()), rtol=0, atol=0)
    assert main(["export", "ckpt=shipped", "format=safetensors", "out=shipped"]) == 1
    assert "is the file being exported" in capsys.readouterr().err


def test_the_qrnn_carries_its_state_through_onnx(tmp_path, onnxruntime):
    folder = make_text_run(tmp_path)
    assert main(["export", f"ckpt={folder}", "format=onnx", "steps=2"]) == 0
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [entry.name for entry in session.get_inputs()]
    assert names == ["tokens", "state_0", "state_1", "state_2"]
    model, tokens = zoo.load(folder), torch.randint(10, (6, 4))
    state, pieces = [tensor.numpy() for tensor in model.initial_state(4)], []
    for chunk in tokens.split(2):
        logits, *state = session.run(None, dict(zip(names, [chunk.numpy(), *state], strict=True)))
        pieces.append(torch.from_numpy(logits))
    torch.testing.assert_close(torch.cat(pieces), model(tokens)[0].detach())


def test_the_qrnn_in_the_other_formats(tmp_path):
    folder = make_text_run(tmp_path)
    for format in ("torch.export", "safetensors"):
        assert main(["export", f"ckpt={folder}", f"format={format}"]) == 0
    model, tokens = zoo.load(folder / "model.safetensors"), torch.randint(10, (1, 5))
    assert model.decoder.weight is model.encoder.weight
    logits, *_ = torch.export.load(folder / "model.pt2").module()(tokens, *model.initial_state(5))
    torch.testing.assert_close(logits, zoo.load(folder)(tokens)[0])
    assert read_weights(None, folder / "model.safetensors").vocabulary


def test_an_export_that_disagrees_is_not_written(run, monkeypatch, capsys):
    monkeypatch.setattr(
        export, "restore", lambda w: [zoo.create_model(w.model, **w.options).eval()]
    )
    assert main(["export", f"ckpt={run.folder}", "out=wrong.safetensors"]) == 1
    assert "nothing was written" in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["format=onxx"], "Did you mean onnx"),
        (["format=pt2", "out=model.onnx"], "End it in .pt2"),
        (["out=model.pth"], "looks like a file"),
        (["format=safetensors", "classes=[a,b]"], "2 names"),
        (["steps=0"], "steps"),
        (["format=onnx"], "pip install onnx"),
    ],
)
def test_mistakes(run, monkeypatch, capsys, args, message):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    assert main(["export", f"ckpt={run.folder}", *args]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "pt2"])
@pytest.mark.parametrize(
    ("name", "options", "frozen_bn"),
    [
        *(
            (name, {}, False)
            for name in zoo.list_models()
            if name not in ("qrnn", "vgg16", "vgg19")
        ),
        ("googlenet", {"aux_logits": True, "transform_input": True}, True),
        ("resnet18", {}, True),
        ("torchvision/mobilenet_v3_small", {}, True),
        ("shufflenet", {"groups": 8}, True),
    ],
)
def test_every_architecture_passes_the_check(
    tmp_path, onnxruntime, name, options, frozen_bn, format
):
    options = {"num_classes": 3, **options}
    state = randomise(zoo.create_model(name, **options)).state_dict()
    size = Preprocessing(96, 96)
    save_run(tmp_path, Checkpoint(name, options, frozen_bn, state, {}, list("abc"), size))
    assert main(["export", f"ckpt={tmp_path}", f"format={format}"]) == 0
    for file in (f"model.{format}", "checkpoints/best.ckpt"):
        (tmp_path / file).unlink()
