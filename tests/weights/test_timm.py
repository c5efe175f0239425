"""timm's layout, from Hugging Face's cache and from a folder."""

import hashlib
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

import zoo
from tests.weights.fakes import TIMM_CONFIG, assert_same_logits, write_timm_folder
from zoo.errors import UserError
from zoo.weights import hub, imagenet, networks
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.sources import read_weights

# The keys of a ResNet-18 with two classes, and next to none of its bytes.
STUB = {key: torch.zeros(1) for key in networks.outline("resnet18", {}).shapes}
STUB |= {"fc.weight": torch.zeros(2, 512), "fc.bias": torch.zeros(2)}


def fill_cache(repo, state):
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    write_timm_folder(folder / "snapshots" / ("a" * 40), state)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("a" * 40)


@pytest.mark.parametrize("spec", ["pretrained", "hf:timm/resnet18.a1_in1k"])
def test_offline_from_a_filled_cache(resnet, spec):
    fill_cache("timm/resnet18.a1_in1k", resnet.state_dict())
    assert_same_logits(zoo.create_model("resnet18", weights=spec), resnet)


def test_timm_loads_its_own_release(resnet):
    pytest.importorskip("timm")
    with pytest.raises(UserError, match=r"timm/resnet18\.a1_in1k/resolve.*one folder"):
        zoo.create_model("timm/resnet18", weights="pretrained")
    fill_cache("timm/resnet18.a1_in1k", resnet.state_dict())
    model = zoo.create_model("timm/resnet18.a1_in1k", weights="pretrained")
    assert_same_logits(model, resnet)
    assert (model.classes[1], model.preprocessing) == (
        "goldfish",
        Preprocessing(224, 235, "bicubic"),
    )


def test_model_args_are_built_by_timm_or_refused(resnet, tmp_path):
    timm = pytest.importorskip("timm")
    folder = write_timm_folder(tmp_path, resnet.state_dict(), model_args={"act_layer": "silu"})
    peer = timm.create_model("resnet18", act_layer="silu")
    peer.load_state_dict(resnet.state_dict())
    assert_same_logits(zoo.load(folder), peer)
    for name in ("resnet18", "torchvision/resnet18"):
        with pytest.raises(UserError, match=r"act_layer=silu.*Use model=timm/resnet18"):
            read_weights(name, folder)


def test_a_view_that_we_can_only_approach_is_named(tmp_path, caplog):
    config = TIMM_CONFIG["pretrained_cfg"] | {"crop_mode": "squash"}
    weights = read_weights(None, write_timm_folder(tmp_path, STUB, pretrained_cfg=config))
    assert weights.preprocessing.fit == "squash"
    assert "crop_mode=squash, crop_pct=0.95" in caplog.text


@pytest.mark.parametrize("name", ["resnet34", "resnet50", "resnet101"])
def test_offline_with_an_empty_cache_gives_the_url(name):
    url = f"timm/{name}.a1_in1k/resolve/main/model.safetensors"
    with pytest.raises(UserError, match=f"{re.escape(url)}.*one folder"):
        zoo.create_model(name, weights="pretrained")


def test_a_repository_with_only_a_pickle(resnet, tmp_path, monkeypatch):
    def download(repo, name, revision):
        assert (repo, revision) == ("me/mine", "v2")
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        zoo.create_model("resnet18", weights="hf:me/mine@v2")
    torch.save(resnet.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_logits(zoo.create_model("resnet18", weights="hf:me/mine@v2"), resnet)


@pytest.mark.parametrize("spec", ["hf:resnet18", "hf:a/b/c", "hf:a b/c"])
def test_malformed_repository_names(spec):
    with pytest.raises(UserError, match="repository"):
        read_weights("resnet18", spec)


def test_a_local_copy_in_fp16_brings_its_config(resnet, tmp_path):
    state = {k: v.half() if v.is_floating_point() else v for k, v in resnet.state_dict().items()}
    folder = write_timm_folder(tmp_path / "copy", state)
    weights = read_weights("resnet18", folder / "model.safetensors")
    assert weights.preprocessing == Preprocessing(224, 235, "bicubic")
    assert weights.published["top1"] == 0.7149
    assert weights.synsets == sorted(set(imagenet.synsets()))
    assert (weights.synsets[999], weights.classes[999]) == ("n15075141", "toilet tissue")
    assert torch.equal(zoo.load(folder).fc.weight, resnet.fc.weight.half().float())


@pytest.mark.parametrize("names", [["cat", "dog"], {"1": "dog", "0": "cat"}])
def test_a_fine_tuned_model_has_its_own_classes(tmp_path, names):
    weights = read_weights(
        None, write_timm_folder(tmp_path, STUB, num_classes=2, label_names=names)
    )
    assert (weights.classes, weights.synsets, weights.published) == (["cat", "dog"], None, {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "resnet50"}, "for resnet50, not resnet18. Use model=resnet50"),
        ({"architecture": "resnetblur18"}, "Use model=timm/resnetblur18"),
        ({"global_pool": "max"}, "global_pool=max, which resnet18 would ignore"),
        ({"label_names": ["one"]}, "1 label names for 2"),
        ({"pretrained_cfg": {}}, "lacks 'input_size'"),
        ({"pretrained_cfg": 3}, "Cannot use"),
        ({"pretrained_cfg": TIMM_CONFIG["pretrained_cfg"] | {"input_size": [1, 8, 8]}}, "square"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read_weights("resnet18", write_timm_folder(tmp_path, STUB, **change))


@pytest.mark.parametrize("model", ["resnet18", "timm/resnet18"])
def test_a_cached_file_with_the_wrong_hash_is_refused(resnet, model):
    pytest.importorskip("timm")
    fill_cache("timm/resnet18.a1_in1k", resnet.state_dict())
    (file,) = Path(constants.HF_HUB_CACHE).rglob("model.safetensors")
    content = file.read_bytes()
    blob = file.rename(file.parents[2] / hashlib.sha256(content).hexdigest())
    file.symlink_to(blob)
    assert read_weights(model, "pretrained").options["num_classes"] == 1000
    blob.write_bytes(content[:-4] + b"\1\2\3\4")
    with pytest.raises(UserError, match=f"fails its hash check. Delete {blob}"):
        read_weights(model, "pretrained")


@pytest.mark.parametrize(
    ("kind", "status", "token", "message"),
    [
        (GatedRepoError, 403, "t", "is gated. Accept its terms"),
        (RepositoryNotFoundError, 401, "t", "refuses your token"),
        (HfHubHTTPError, 401, "t", "refuses your token"),
        (RepositoryNotFoundError, 401, None, "Check the spelling"),
        (HfHubHTTPError, 503, "t", "Cannot download"),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_hubs_refusals_are_told_apart(monkeypatch, kind, status, token, message, wrapped):
    def refuse(*_, **__):
        error = kind("refused", response=Mock(status_code=status, headers={}))
        if wrapped:
            raise LocalEntryNotFoundError("not in the cache either") from error
        raise error

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    monkeypatch.setattr(hub, "get_token", lambda: token)
    with pytest.raises(UserError, match=message):
        read_weights(None, "hf:owner/name")


def test_deprecated_names_are_resolved_as_timm_resolves_them():
    timm = pytest.importorskip("timm")
    releases = set(timm.list_pretrained())
    for old, new in timm.models.get_deprecated_models().items():
        if new in releases:
            config = timm.models.get_pretrained_cfg(new)
            steps = networks.default_preprocessing(f"timm/{old}")
            assert (steps.size, steps.mean) == (config.input_size[1], tuple(config.mean))
    with pytest.raises(UserError, match=r"Cannot download .*resnet18\.fb_ssl_yfcc100m"):
        read_weights("timm/ssl_resnet18", "pretrained")
