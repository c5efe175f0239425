"""Other people's networks give the plain model's outputs, gradients and state once accelerated."""

import copy
from itertools import pairwise

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import zoo
from tests.fusion.plain import loss_of, program
from tests.models.parity import assert_as_accurate, on_the_gpu
from zoo.bench.subjects import calibrate_bn
from zoo.ops.checks.harness import relative_error
from zoo.ops.runtime.backend import cuda_math

# One of each family, with the side of its images.
TORCHVISION = dict.fromkeys(
    [
        *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s"),
        *("googlenet", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf"),
        *("resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_t"),
        *("swin_v2_t", "vgg11_bn", "wide_resnet50_2"),
    ],
    64,
) | {"inception_v3": 299, "maxvit_t": 224, "vit_b_32": 224}
TIMM = [
    *("convnext_atto", "cspresnet50", "densenet121", "dla34", "dpn68", "efficientnet_b0"),
    *("ese_vovnet19b_dw", "ghostnet_050", "hrnet_w18_small", "mobilenetv3_small_100"),
    *("mobilenetv4_conv_small", "nf_regnet_b0", "regnety_002", "repvgg_a0", "res2net50_26w_4s"),
    *("resnest14d", "resnet26d", "resnetblur18", "resnetv2_50", "rexnet_100", "seresnet18"),
    *("tf_efficientnet_b0", "xception41"),
]


@torch.no_grad()
def tamed(model, shape):
    """No chance, no BN that starts at zero, and few ReLUs on the edge."""
    for layer in model.modules():
        for rate in ("p", "drop_prob", "drop_rate", "dropout"):
            if isinstance(getattr(layer, rate, None), float):
                setattr(layer, rate, 0.0)
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 1.0), layer.bias.uniform_(0.5, 1.0)
    calibrate_bn(model, torch.randn(shape, device=next(model.parameters()).device))
    return model


def check(plain, shape, device):
    ours = zoo.accelerate(copy.deepcopy(tamed(plain, shape)))
    assert_as_accurate(ours, plain, shape, device, torch.float32)
    if any(isinstance(layer, nn.BatchNorm2d | nn.MaxPool2d) for layer in plain.modules()):
        assert " 0 of " not in zoo.explain(ours).splitlines()[0]


@on_the_gpu
@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name, kernel_device):
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    with kernel_device:
        model = torchvision.models.get_model(name, num_classes=10, **options).to(kernel_device)
    check(model, (3, 3, TORCHVISION[name], TORCHVISION[name]), kernel_device)


@on_the_gpu
@pytest.mark.parametrize("name", TIMM)
def test_timm(name, kernel_device, monkeypatch):
    # The plain RepVGG would meet the fault that `guard_cpu_gradients` describes.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", name != "repvgg_a0")
    model = timm.create_model(name, num_classes=10).to(kernel_device)
    check(model, (4, 3, 64, 64), kernel_device)


class UNet(nn.Module):
    def __init__(self, widths=(6, 12, 20)):
        super().__init__()

        def double(inputs, outputs):
            layers = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
            again = [nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
            return nn.Sequential(*layers, *again, nn.ReLU(inplace=True))

        self.down = nn.ModuleList(map(double, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for b, a in pairwise(widths))
        self.up = nn.ModuleList(double(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            x = stage(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for skip, grow, stage in reversed(list(zip(skips, self.grow, self.up, strict=False))):
            x = grow(x)
            x = F.pad(x, [0, skip.size(3) - x.size(3), 0, skip.size(2) - x.size(2)])
            x = stage(torch.cat([skip, x], dim=1))
        return self.head(x)


def test_a_u_net(kernel_device):
    check(UNet().to(kernel_device), (2, 3, 13, 18), kernel_device)
    assert zoo.explain(UNet()).startswith("UNet: 23 of 23 ")


@on_the_gpu
@cuda_math(tf32=False, autotune=False)
def test_faster_r_cnn_with_frozen_bn(device):
    from torchvision.models.detection import FasterRCNN, backbone_utils

    from zoo.bench.peers import freeze_peer

    body = freeze_peer(tamed(torchvision.models.resnet50(), (4, 3, 64, 64)))
    backbone = backbone_utils._resnet_fpn_extractor(body, trainable_layers=3)
    plain = FasterRCNN(backbone, 3, min_size=96, max_size=128, box_batch_size_per_image=16)
    ours = zoo.accelerate(copy.deepcopy(plain.to(device)))
    pictures = [torch.rand(3, 96, width, device=device) for width in (100, 120)]
    target = {"boxes": torch.tensor([[8.0, 8, 70, 80]]), "labels": torch.tensor([1])}
    targets = [{key: value.to(device) for key, value in target.items()}] * 2
    # Which of two proposals with nearly one score is kept is a matter of rounding.
    proposals = [torch.tensor([[4.0, 9, 66, 85], [40, 30, 90, 60]], device=device)] * 2

    def observe(model):
        torch.manual_seed(0)
        model.zero_grad()
        model.rpn.filter_proposals = lambda *_: (proposals, None)
        losses = model.train()(pictures, targets)
        loss_of(losses).backward()
        gradients = [p.grad.flatten() for p in model.backbone.parameters() if p.requires_grad]
        with torch.no_grad():
            scores = model.eval()(pictures)[0]["scores"]
        return torch.stack(list(losses.values())), scores, torch.cat(gradients)

    expected = observe(plain)
    for _ in range(4):
        errors = list(map(relative_error, observe(ours), expected))
        assert max(errors[:2]) < 1e-4 and errors[2] < 1e-2
    assert program(ours.backbone).replayer.replayed_shapes == 1
