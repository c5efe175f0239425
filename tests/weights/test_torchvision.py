"""torchvision's weights, from a server on the loopback interface and from a filled cache."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torchvision.models import get_model_weights

import zoo
from tests.weights.fakes import assert_same_logits, torchvision_model
from zoo.errors import UserError
from zoo.weights.sources import read_weights

SMALL = "shufflenet_v2_x0_5"


class Host(HTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.monkeypatch = monkeypatch
        self.files = {}
        self.requests = 0

    def publish(self, name, model, release="DEFAULT"):
        """Serve `model` in place of a release, under a name that holds its hash."""
        stream = io.BytesIO()
        torch.save(model.state_dict(), stream)
        path = f"/{name}-{hashlib.sha256(stream.getvalue()).hexdigest()[:8]}.pth"
        self.files[path] = stream.getvalue()
        url = f"http://127.0.0.1:{self.server_port}{path}"
        self.monkeypatch.setattr(get_model_weights(name)[release].value, "url", url)
        return path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        content = self.server.files.get(self.path)
        self.send_response(503 if content is None else 200)
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Host(monkeypatch) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def cached(path):
    return Path(torch.hub.get_dir(), "checkpoints", path.lstrip("/"))


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("shufflenet_v2", "shufflenet_v2_x0_5", {"width": 0.5}),
        ("shufflenet_v2", "shufflenet_v2_x1_0", {}),
        ("shufflenet_v2", "shufflenet_v2_x1_5", {"width": 1.5}),
        ("shufflenet_v2", "shufflenet_v2_x2_0", {"width": 2}),
        ("alexnet", "alexnet", {}),
        pytest.param("vgg11", "vgg11", {}, marks=pytest.mark.slow),
        ("torchvision/squeezenet1_1", "squeezenet1_1", {}),
        pytest.param("vgg16", "vgg16", {}, marks=pytest.mark.slow),
        pytest.param("vgg19", "vgg19", {}, marks=pytest.mark.slow),
    ],
)
def test_downloaded_weights_give_torchvisions_logits(host, ours, theirs, options):
    peer = torchvision_model(theirs)
    path = host.publish(theirs, peer)
    assert_same_logits(zoo.create_model(ours, weights="pretrained", **options), peer)
    cached(path).unlink()


def test_googlenet_transforms_its_input_and_warns_of_untrained_heads(host, caplog):
    peer = torchvision_model("googlenet", transform_input=True)
    host.publish("googlenet", peer)
    model = zoo.create_model("googlenet", weights="pretrained")
    assert_same_logits(model, peer)
    assert not any(key.startswith("aux") for key in model.state_dict())
    assert "never trained" not in caplog.text

    model = zoo.create_model("googlenet", weights="pretrained", aux_logits=True)
    assert torch.equal(model.aux1.fc1.weight, peer.aux1.fc1.weight)
    assert "never trained" in caplog.text
    assert host.requests == 1


def test_a_release_by_name(host):
    host.publish("mobilenet_v2", torchvision_model("mobilenet_v2"), "IMAGENET1K_V1")
    weights = read_weights("torchvision/mobilenet_v2.IMAGENET1K_V1", "pretrained")
    assert (weights.preprocessing.resize, weights.published["top1"]) == (
        256,
        pytest.approx(0.71878),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "size", "old"),
    [
        ("densenet121", {}, 64, {"norm1.": "norm.1.", "conv2.": "conv.2."}),
        ("vit_b_32", {}, 224, {"mlp.0.": "mlp.linear_1.", "mlp.3.": "mlp.linear_2."}),
        ("inception_v3", {"transform_input": True, "init_weights": False}, 96, {}),
    ],
)
def test_releases_with_older_keys_or_their_own_options(host, name, options, size, old):
    peer = torchvision_model(name, **options)
    if name.startswith("vit"):
        torch.nn.init.normal_(peer.heads.head.weight)
    state = peer.state_dict()
    for today, before in old.items():
        state = {key.replace(today, before): tensor for key, tensor in state.items()}
    host.publish(name, SimpleNamespace(state_dict=lambda: state))
    assert_same_logits(zoo.create_model(f"torchvision/{name}", weights="pretrained"), peer, size)


def test_the_enum_gives_the_preprocessing_classes_and_accuracy(host):
    host.publish("shufflenet_v2_x1_5", torchvision_model("shufflenet_v2_x1_5"))
    weights = read_weights("shufflenet_v2", "pretrained", {"width": 1.5})
    assert (weights.preprocessing.resize, weights.preprocessing.size) == (232, 224)
    assert (weights.synsets[1], weights.classes[1]) == ("n01443537", "goldfish")
    assert weights.published == pytest.approx({"top1": 0.72996, "top5": 0.91086})


def test_a_renamed_release_is_known_by_its_hash(host, resnet, tmp_path):
    file = tmp_path / "mine.pth"
    file.write_bytes(host.files[host.publish("resnet18", resnet)])
    assert read_weights("resnet18", file).published["top1"] == pytest.approx(0.69758)


def test_a_download_with_the_wrong_hash_is_not_kept(host, small):
    path = host.publish(SMALL, small)
    host.files[path] = host.files[path][:-100]
    with pytest.raises(UserError, match="failed its hash check"):
        zoo.create_model("shufflenet_v2", weights="pretrained", width=0.5)
    assert not cached(path).exists()


def test_with_no_network_the_error_says_where_to_put_the_file(host):
    peer = torchvision_model(SMALL)
    path = host.publish(SMALL, peer)
    content = host.files.pop(path)
    with pytest.raises(UserError) as error:
        zoo.create_model("shufflenet_v2", weights="pretrained", width=0.5)
    assert f"http://127.0.0.1:{host.server_port}{path}" in str(error.value)
    assert str(cached(path)) in str(error.value)

    cached(path).write_bytes(content)
    assert_same_logits(zoo.create_model("shufflenet_v2", weights="pretrained", width=0.5), peer)
    assert host.requests == 1

    torch.save(torchvision_model(SMALL).state_dict(), cached(path))
    with pytest.raises(UserError, match="fails its hash check"):
        read_weights("shufflenet_v2", "pretrained", {"width": 0.5})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("overfeat", {}, "no pretrained weights"),
        ("shufflenet", {}, "Megvii's checkpoint"),
        ("shufflenet_v2", {"width": 0.75}, "no width 0.75"),
        ("resnet81", {}, "Did you mean resnet18"),
    ],
)
def test_weights_that_nobody_published(name, options, message):
    with pytest.raises(UserError, match=message):
        zoo.create_model(name, weights="pretrained", **options)
