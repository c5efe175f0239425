"""What `ImageData` says about its data, and how it serves any Lightning trainer."""

import pickle

import lightning
import pytest
import torch
from PIL import Image
from torch import nn

from tests.data.photos import class_folders, epoch, lay_out, save
from zoo.data.images import ImageData
from zoo.weights.preprocessing import Preprocessing

PETS = [f"{name}/{i}.jpg" for name, count in (("cat", 10), ("dog", 20)) for i in range(count)]


def test_the_account_of_class_folders(tmp_path):
    data = ImageData(root=lay_out(tmp_path / "pets", *PETS))
    assert data.describe().split("\n  ") == [
        f"{tmp_path}/pets: 27 train and 3 val pictures in 2 classes, at 224 px",
        "train: a folder for each class in pets/",
        "val: held out of each class (data.val_fraction=0.1)",
        "classes (train/val): cat (9/1), dog (18/2)",
    ]
    assert data.class_counts() == [9, 18]


def test_the_account_of_a_table_with_many_classes(tmp_path):
    rows = "".join(f"{i}.jpg;é{i % 25:02};{'val' if i > 50 else 'train'}\n" for i in range(52))
    lay_out(
        tmp_path, *(f"{i}.jpg" for i in range(52)), t_csv=f"img;label;set\n{rows}".encode("cp1252")
    )
    account = ImageData(root=tmp_path).describe()
    assert "t.csv (cp1252), files in column 'img', labels in column 'label', splits in" in account
    assert "and 5 more. The smallest is é01 (2/1) and the largest é00 (3/0)" in account


@pytest.mark.parametrize(
    ("classes", "flip", "flips"),
    [
        (("left", "right"), None, False),
        (("TurnLeft", "stop", "turn_right"), None, False),
        (("leftarrow", "rightarrow"), None, False),
        (("left", "right"), True, True),
        (("orca", "right whale"), None, True),
    ],
)
def test_no_flip_turns_one_class_into_another(tmp_path, classes, flip, flips):
    for label, name in enumerate(classes):
        for i in range(8):
            picture = Image.new("L", (8, 8), 10 * label + i)
            picture.paste(255, (0, 0, 4, 8))
            save(picture, tmp_path / name / f"{i}.png")
    images, _ = epoch(ImageData(root=tmp_path, image_size=8, crop="none", flip=flip, workers=0))
    assert (images[..., 0] < images[..., -1]).any() == flips


def test_keys_are_laid_over_the_weights_preprocessing():
    theirs = Preprocessing(size=64, resize=64, fit="pad", bit_depth=12)
    assert ImageData(preprocessing=theirs).preprocessing == theirs
    ours = ImageData(preprocessing=theirs, fit="squash", alpha="ignore").preprocessing
    assert (ours.fit, ours.bit_depth, ours.alpha) == ("squash", 12, "ignore")


def test_it_can_be_sent_to_a_spawned_rank(tmp_path):
    data = ImageData(root=lay_out(tmp_path, *PETS))
    assert pickle.loads(pickle.dumps(data)).describe() == data.describe()


class Stock(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = nn.Linear(3, 2), []

    def training_step(self, batch, index):
        self.seen.append(batch[0])
        return nn.functional.cross_entropy(self.linear(batch[0].mean((2, 3))), batch[1])

    def validation_step(self, batch, index):
        self.log("count", float(len(batch[1])), reduce_fx="sum")

    test_step = validation_step

    def predict_step(self, batch, index):
        return batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_under_a_stock_trainer(tmp_path):
    root = class_folders(tmp_path / "pets", {"cat": 6, "dog": 6})

    def fit(epochs, checkpoint=None):
        data = ImageData(root=root, image_size=8, batch_size=4, test_fraction=0.2, workers=0)
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, logger=False
        )
        trainer.fit(model := Stock(), data, ckpt_path=checkpoint)
        return trainer, model, data

    trainer, model, data = fit(2)
    assert len(model.seen) == 4 and not torch.equal(model.seen[0], model.seen[2])
    assert trainer.validate(model, data) == trainer.test(model, data) == [{"count": 2}]
    assert torch.cat(trainer.predict(model, data)).tolist() == [0, 1]
    resumed = fit(2, fit(1)[0].checkpoint_callback.best_model_path)[1]
    assert torch.equal(torch.cat(resumed.seen), torch.cat(model.seen[2:]))
