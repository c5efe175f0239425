"""What a recipe chooses once it has seen the data."""

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import zoo
from tests.training.harness import assert_same_run, last, signal_after, train
from zoo.cli import main
from zoo.cli.train_plan import plan_run
from zoo.cli.train_sizing import keep_small_pictures, size_backbone_rate, size_run
from zoo.data.images import ImageData
from zoo.data.images.sources.splits import ArraySplit
from zoo.errors import UserError
from zoo.tasks.classification import ClassificationTask
from zoo.training.lightning.trainer import build_trainer
from zoo.training.recipe import Recipe
from zoo.training.settings import Optim
from zoo.weights import timm
from zoo.weights.create import assemble
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights


def folder(root, side):
    rng, shape = np.random.default_rng(0), (*np.broadcast_to(side, 2), 3)
    for split, count in (("train", 8), ("val", 4)):
        for index in range(count):
            file = root / split / "ab"[index % 2] / f"{index}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, shape, dtype=np.uint8)).save(file)
    return root


def sized(root, args, count=None):
    plan = plan_run([f"data.root={root}", "trainer.accelerator=cpu", *args.split()])
    config, trainer = plan.config, build_trainer(plan.config["trainer"])
    data = ImageData(**config["data"])
    keep_small_pictures(config, data)
    if count:
        data.split = lambda _: ArraySplit(["a"], np.zeros(count, int), np.zeros((count, 1, 1)))
    size_run(config, data, max(data.preprocessing.shape), trainer)
    assert trainer.max_epochs == config["trainer"]["max_epochs"]
    for key in ("batch_size", "augment", "crop"):
        assert getattr(data.options, key) == config["data"][key]
    return config, data.preprocessing


@pytest.mark.parametrize(
    ("side", "args", "stem", "size", "resize", "crop"),
    [
        (28, "model=resnet18", "small", 28, 28, "shift"),
        (64, "model=googlenet", "small", 64, 64, "shift"),
        ((24, 48), "model=resnet18", "small", (24, 48), 24, None),
        (65, "model=googlenet", "imagenet", 224, 256, None),
        (65, "model=googlenet data.image_size=56", "small", 56, 64, None),
        (28, "model=resnet18 data.image_size=224", "imagenet", 224, 256, None),
        (28, "model=resnet18 model.stem=imagenet data.crop=none", "imagenet", 28, 28, "none"),
        (28, "model=resnet18 data.fit=pad", "small", 28, 28, None),
        (28, "model=resnet18 weights=w", None, 224, 256, None),
        (28, "model=alexnet", None, 224, 256, None),
    ],
)
def test_small_pictures_stay_small(tmp_path, side, args, stem, size, resize, crop):
    config, steps = sized(folder(tmp_path, side), args)
    assert (config["model"].get("stem"), config["data"]["crop"]) == (stem, crop)
    assert (steps.size, steps.resize) == (size, resize)


@pytest.mark.parametrize(
    ("count", "side", "args", "expected"),
    [
        (500, 80, "", (120, 32, "strong")),
        (50_000, 80, "", (60, 64, "strong")),
        (50_000, 32, "", (50, 512, "strong")),
        (50_000, 32, "trainer.max_epochs=5 data.batch_size=7", (5, 7, "basic")),
        (50_000, 32, "trainer.max_steps=9000", (-1, 512, "strong")),
        (50_000, 32, "data.flip=false", (50, 512, "basic")),
        (100, 80, "weights=w", (30, 32, "strong")),
        (750, 80, "weights=w", (24, 32, "strong")),
        (3000, 80, "weights=w", (12, 32, "strong")),
        (750, 80, "weights=w trainer.max_epochs=3", (3, 32, "basic")),
        (750, 80, "sizing.rows=[{epochs:3}] data.augment=none", (3, 64, "none")),
    ],
)
def test_a_run_suits_the_count_and_given_keys_win(tmp_path, count, side, args, expected):
    config, _ = sized(folder(tmp_path, side), f"model=resnet18 {args}", count)
    keys = config["data"]
    assert (config["trainer"]["max_epochs"], keys["batch_size"], keys["augment"]) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("[{epoch:3}]", "Did you mean epochs"),
        ("[{batch_size:3}]", "needs epochs"),
        ("[{epochs:0}]", "epochs must be"),
        ("[{epochs:3,min_pictures:9}]", "any data"),
        ("[]", "needs a length"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(UserError, match=message):
        plan_run(["model=resnet18", "data.root=x", f"sizing.rows={rows}"])


@pytest.mark.parametrize(
    ("size", "keys", "scale"),
    [(0.2, [], 0.4), (0.02, [], 0.04), (0.2, ["optim.backbone_lr_scale=0.5"], 0.5)],
)
def test_the_backbones_rate_suits_the_size_of_its_weights(tmp_path, size, keys, scale):
    state = zoo.create_model("shufflenet_v2", 2, width=0.5).state_dict()
    state = {k: torch.randn_like(v).sign() * size if v.ndim > 1 else v for k, v in state.items()}
    torch.save(state, tmp_path / "weights.pt")
    args = ["model=shufflenet_v2", f"weights={tmp_path / 'weights.pt'}", "data.image_size=32"]
    args += [f"data.root={folder(tmp_path / 'data', 32)}", "data.workers=0", "optim.lr=0.01"]
    args += ["trainer.accelerator=cpu", "trainer.max_steps=1", "optim.weight_decay=0"]
    assert train(*args, *keys, f"out={tmp_path / 'run'}") == 0
    saved = last(tmp_path / "run")
    assert saved.config["optim"]["backbone_lr_scale"] == scale
    # Adam's first step is as long as its rate.
    step = saved.state_dict["conv1.0.weight"] - state["conv1.0.weight"]
    assert step.abs().max() == pytest.approx(0.01 * scale, rel=0.01)


@pytest.mark.parametrize(("task", "after"), [("classification", 12), ("multilabel", 30)])
def test_fine_tuned_tags_get_strong_augmentation_later_than_classes(task, after):
    config = plan_run(["model=resnet18", "weights=w", "data.root=x", f"task={task}"]).config
    assert config["sizing"]["strong_epochs"] == after


@pytest.mark.parametrize(("norm", "scale"), [(nn.BatchNorm1d, 0.2), (nn.LayerNorm, 0.06)])
def test_a_backbone_with_layer_norm_takes_smaller_steps(norm, scale):
    model = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Linear(4, 2))
    nn.init.constant_(model[0].weight, 0.1)
    recipe = Recipe(Optim(backbone_lr_scale=None))
    task = ClassificationTask(model, recipe, ["a", "b"], Preprocessing(2, 2))
    size_backbone_rate({"frozen_bn": False, "optim": {}}, task)
    assert task.recipe.optim.backbone_lr_scale == scale


def test_a_default_run_on_small_pictures_resumes_exactly_and_exports(tmp_path):
    root, whole, broken = folder(tmp_path / "data", 12), tmp_path / "a", tmp_path / "b"
    args = ["model=shufflenet_v2", "model.width=0.5", f"data.root={root}", "data.workers=0"]
    args += ["sizing.rows=[{epochs:2,batch_size:4}]", "sizing.strong_epochs=2"]
    args += ["trainer.accelerator=cpu"]
    assert train(*args, f"out={whole}") == 0
    with signal_after(3):
        assert train(*args, f"out={broken}") == 143
    assert train(f"resume={broken}") == 0
    assert_same_run(broken, whole)
    saved = last(whole)
    assert (saved.options["stem"], saved.config["optim"]["name"]) == ("small", "muon")
    assert saved.training["position"]["step"] == 4

    file = tmp_path / "model.safetensors"
    assert main(["export", f"ckpt={whole}", f"out={file}"]) == 0
    model = zoo.load(file)
    picture = Image.open(root / "val" / "a" / "0.png")
    steps = model.preprocessing
    pixels = (np.asarray(picture) / 255 - steps.mean) / steps.std
    images = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
    torch.testing.assert_close(model.transform(picture)[None], images)
    expected = zoo.create_model("shufflenet_v2", 2, width=0.5, stem="small").eval()
    expected.load_state_dict(safetensors.torch.load_file(file))
    torch.testing.assert_close(model(images), expected(images))


@pytest.mark.parametrize("stem", ["imagenet", "small"])
def test_timm_is_offered_only_the_network_that_it_has(stem):
    with torch.device("meta"):
        options = assemble("resnet18", None, stem=stem)[1]
    weights = Weights("resnet18", {}, "", options, preprocessing=Preprocessing())
    assert (timm.describe(weights) is None) == (stem == "small")
