import pytest
import torch

import zoo
from tests.weights.fakes import assert_same_logits, randomise, torchvision_model
from zoo.errors import UserError
from zoo.weights.checkpoint import Checkpoint, write_checkpoint
from zoo.weights.create import assemble
from zoo.weights.finetune import freeze
from zoo.weights.fitting import load_strictly
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights


def described(name, model, classes=None, **options):
    return Weights(name, dict(model.state_dict()), "the file", options, classes=classes)


def test_another_class_count_gets_new_main_and_auxiliary_heads(caplog):
    peer = torchvision_model("googlenet", num_classes=9)
    weights = described("googlenet", peer, num_classes=9)
    model, options = assemble("googlenet", weights, num_classes=4, aux_logits=True)
    assert options == {"num_classes": 4, "aux_logits": True}
    assert [logits.shape for logits in model(torch.randn(2, 3, 64, 64))] == [(2, 4)] * 3
    assert torch.equal(model.conv1.conv.weight, peer.conv1.conv.weight)
    assert torch.equal(model.aux2.fc1.weight, peer.aux2.fc1.weight)
    assert "New heads (fc, aux1.fc2, aux2.fc2) for 4 classes" in caplog.text


def test_auxiliary_heads_that_the_weights_lack_are_new(caplog):
    peer = torchvision_model("googlenet", aux_logits=False)
    model, _ = assemble("googlenet", described("googlenet", peer), aux_logits=True)
    assert_same_logits(model, peer)
    assert "no auxiliary heads" in caplog.text


@pytest.mark.parametrize(("classes", "kept"), [("abcdefg", True), ("tuvwxyz", False)])
def test_the_head_is_kept_only_for_the_same_classes(small, classes, kept):
    weights = described("shufflenet_v2", small, list("abcdefg"), num_classes=7, width=0.5)
    model, _ = assemble("shufflenet_v2", weights, classes=list(classes))
    assert torch.equal(model.fc.weight, small.fc.weight) == kept


def test_weights_of_another_architecture_are_refused(small, tmp_path):
    torch.save(small.state_dict(), tmp_path / "small.pth")
    with pytest.raises(UserError, match=r"does not fit resnet18: \d+ tensors missing \(conv1"):
        zoo.create_model("resnet18", weights=tmp_path / "small.pth")
    with pytest.raises(UserError, match=r"of another shape.*made with width=0\.5"):
        zoo.create_model("shufflenet_v2", weights=tmp_path / "small.pth", width=1.0)
    with pytest.raises(UserError, match="does not say which model"):
        zoo.load(tmp_path / "small.pth")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("conv5.1.running_var", None, "1 tensor missing"),
        ("extra.weight", torch.ones(1), "1 tensor unexpected"),
        ("fc.weight", torch.ones(7, 512), "1 tensor of another shape"),
        ("conv5.1.bias", torch.empty(1024, device="meta"), "without plain values"),
    ],
)
def test_a_refused_load_changes_nothing(small, key, value, message):
    state = {k: v for k, v in (small.state_dict() | {key: value}).items() if v is not None}
    model = zoo.create_model("shufflenet_v2", 3, width=0.5)
    before = {k: v.clone() for k, v in model.state_dict().items()}
    with pytest.raises(UserError, match=message):
        load_strictly(model, Weights("shufflenet_v2", state, "the file"), {}, new_heads=["fc"])
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_frozen_bn_loads_an_ordinary_checkpoint_and_stays_frozen(small):
    weights = described("shufflenet_v2", small, num_classes=7, width=0.5)
    model, _ = assemble("shufflenet_v2", weights, frozen_bn=True)
    images = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(model.train()(images), small(images), rtol=1e-4, atol=1e-4)
    assert_same_logits(model, small)


def test_sync_batchnorm_conversion_keeps_the_activations(small):
    weights = described("shufflenet_v2", small, num_classes=7, width=0.5)
    model, _ = assemble("shufflenet_v2", weights)
    assert_same_logits(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), small)


@pytest.mark.parametrize(("groups", "width"), [(3, 0.5), (3, 1.5), (8, 0.5), (8, 2.0), (1, 1.0)])
def test_megviis_checkpoints_bring_their_options_and_preprocessing(tmp_path, groups, width):
    peer = randomise(zoo.create_model("shufflenet", groups=groups, width=width))
    state = {f"module.{key}": value for key, value in peer.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "1.0x.pth.tar")
    weights = read_weights("shufflenet", tmp_path / "1.0x.pth.tar")
    assert weights.options == {"num_classes": 1000, "groups": groups, "width": width}
    assert weights.synsets[0] == "n01440764"
    steps = weights.preprocessing
    assert (steps.bgr, steps.antialias, steps.resize, steps.size) == (True, False, 256, 224)
    assert (1 - steps.mean[0]) / steps.std[0] == pytest.approx(255)
    assert_same_logits(assemble("shufflenet", weights)[0], peer)


def test_awd_lstm_lms_state_dict(tmp_path):
    peer = zoo.create_model("qrnn", 11, embedding_size=4, hidden_size=6, num_layers=2).eval()
    state = {
        key.replace("linear.weight", "linear.weight_raw").replace(
            "linear.", "linear.module."
        ): value
        for key, value in peer.state_dict().items()
    }
    torch.save(state, tmp_path / "awd.pt")
    tokens = torch.randint(11, (5, 2))
    model = zoo.create_model("qrnn", weights=tmp_path / "awd.pt").eval()
    assert torch.equal(model(tokens)[0], peer(tokens)[0])
    with pytest.raises(UserError, match="made with num_classes=11"):
        zoo.create_model("qrnn", 12, weights=tmp_path / "awd.pt")


def test_a_run_folder_loads_in_eval_mode_even_if_partly_frozen(tmp_path):
    options = {"num_classes": 3, "width": 0.5}
    trained = randomise(zoo.create_model("shufflenet_v2", **options))
    freeze(trained, "stage2")
    (tmp_path / "checkpoints").mkdir()
    saved = Checkpoint("shufflenet_v2", options, False, trained.state_dict(), {})
    write_checkpoint(saved, tmp_path / "checkpoints" / "best.ckpt")
    model = zoo.load(tmp_path)
    assert not any(module.training for module in model.modules())
    assert_same_logits(model, trained)
    with pytest.raises(UserError, match="for shufflenet_v2, not resnet18"):
        zoo.create_model("resnet18", weights=tmp_path)
