"""Networks without BN: GroupNorm, InstanceNorm, and ConvNeXt's block as people write it."""

import copy
import weakref

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.ops import FrozenBatchNorm2d

from tests.fusion.plain import assert_as_plain, program, replays, steps_of
from tests.models.parity import assert_as_accurate
from zoo import accelerate, explain
from zoo.fusion import chain
from zoo.fusion.graph import name_of
from zoo.fusion.plan import InDtypes


class WrittenLayerNorm(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        x = centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + self.eps)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class LastAxisBlock(nn.Module):
    """The response norm and the layer scale both come before the permutation back."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 24), nn.Linear(24, width)
        self.gain, self.shift = (nn.Parameter(torch.zeros(1, 1, 1, 24)) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        y = F.gelu(self.up(self.norm(x.permute(0, 2, 3, 1).contiguous())), approximate="tanh")
        lengths = torch.linalg.vector_norm(y, ord=2, dim=(1, 2), keepdim=True)
        y = self.gain * (y * (lengths / (lengths.mean(-1, keepdim=True) + 1e-6))) + self.shift + y
        return x + (self.scale * self.down(y)).permute(0, 3, 1, 2)


class PreActivated(nn.Module):
    """A block of a diffusion autoencoder."""

    def __init__(self, width):
        super().__init__()
        unit = lambda: [nn.GroupNorm(4, width), nn.SiLU(), nn.Dropout(0.0), conv(width, width)]  # noqa: E731
        self.body = nn.Sequential(*unit(), *unit())

    def forward(self, x):
        return (x + self.body(x)) / 1.0


def conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def group_normed(width):
    norm = lambda channels, **_: nn.GroupNorm(2, channels)  # noqa: E731
    shortcut = nn.Sequential(nn.Conv2d(width, 16, 1, bias=False), norm(16))
    block = timm.models.resnet.Bottleneck
    return [
        block(width, 4, 1, shortcut, norm_layer=norm),
        block(16, 4, norm_layer=norm),
        conv(16, 8),
    ]


NETWORKS = {
    "GroupNorm ResNet": lambda: group_normed(12),
    "autoencoder": lambda: [PreActivated(12), nn.GroupNorm(3, 12), nn.SiLU(), conv(12, 8)],
    "pix2pix": lambda: [
        *(nn.InstanceNorm2d(12), nn.LeakyReLU(0.2, True), conv(12, 8)),
        *(nn.InstanceNorm2d(8, affine=True), nn.ReLU(True)),
    ],
    "timm ConvNeXt": lambda: [
        LayerNorm2d(12),
        *(ConvNeXtBlock(12, kernel_size=3, ls_init_value=1.0) for _ in range(2)),
        *(LayerNorm2d(12), conv(12, 8)),
    ],
    "torchvision ConvNeXt": lambda: [CNBlock(12, 1.0, 0.0), conv(12, 8)],
    "ConvNeXt v2": lambda: [
        ConvNeXtBlock(12, kernel_size=3, use_grn=True, ls_init_value=None),
        ConvNeXtBlock(12, kernel_size=3, use_grn=True, conv_mlp=True),
    ],
    "written out": lambda: [WrittenLayerNorm(12), LastAxisBlock(12)],
}


def network(layers):
    plain = nn.Sequential(conv(8, 12), *layers)
    with torch.no_grad():
        for parameter in plain.parameters():
            if parameter.squeeze().dim() == 1:
                parameter.uniform_(0.5, 1.5)
    return accelerate(copy.deepcopy(plain)), plain


def left_to_torch(model):
    nodes = [op.node for step in steps_of(program(model)) if not step.name for op in step.own]
    return set(map(name_of, nodes)) - {"view", "reshape", "getitem"}


def mixed(device):
    return torch.autocast(device.type, torch.bfloat16)


def pictures(device, batch=2):
    return torch.randn(batch, 5, 6, 8, device=device).permute(0, 3, 1, 2)


@pytest.mark.parametrize("name", NETWORKS)
def test_under_autocast_all_of_it_is_fused(name, kernel_device, norms_in_float32):
    ours, plain = network(NETWORKS[name]())
    assert_as_accurate(ours, plain, (2, 8, 5, 6), kernel_device, torch.bfloat16)
    with mixed(kernel_device):
        assert ours(x := pictures(kernel_device)).dtype == plain(x).dtype
    assert not left_to_torch(ours)


@pytest.mark.parametrize("name", ["GroupNorm ResNet", "written out"])
def test_in_float32_and_nchw_with_batches_that_change(name, device):
    ours = network(NETWORKS[name]())[0].to(device)
    for batch in (3, 2):
        assert_as_plain(ours, pictures(device, batch).contiguous(), calls=3)
    assert replays(ours) and "group_norm" not in left_to_torch(ours)
    # As convolutions they could run in TF32.
    assert ("linear" in left_to_torch(ours)) == (name == "written out")


def test_only_what_a_sum_reads_is_stored_in_float32(kernel_device, norms_in_float32):
    ours = network(group_normed(12))[0].to(kernel_device)
    with mixed(kernel_device):
        ours(pictures(kernel_device))
    stored = [step.dtypes for step in steps_of(program(ours)) if isinstance(step, InDtypes)]
    narrow, wide = [torch.bfloat16], [torch.float32]
    assert stored == [narrow, narrow, wide, wide + narrow, narrow, narrow, narrow]


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(("side", "scale"), [(5, None), (10, None), (10, 1.0)])
def test_a_response_norm_takes_the_gelu_and_remakes_a_large_result(
    device, norms_in_float32, monkeypatch, side, scale, replay
):
    plain = network([ConvNeXtBlock(12, kernel_size=3, use_grn=True, ls_init_value=scale)])[1]
    plain, x = plain.to(device), torch.randn(2, 8, side, side, device=device)
    results, convolve = [], chain.convolve

    def watched(source, filters, norms):
        if filters.inputs == 4 * 12:
            results.append(weakref.ref(source.x.untyped_storage()))
        return convolve(source, filters, norms)

    def gradients():
        ours = accelerate(copy.deepcopy(plain), replay=replay)
        for _ in range(1 + 2 * replay):
            with mixed(device):
                loss = ours(x).float().square().sum()
            kept = results[-1]() is not None
            found = torch.autograd.grad(loss, list(ours.parameters()))
        assert not any(
            step.name == "chain" and step.chains[0].activation for step in steps_of(program(ours))
        )
        return kept, found

    monkeypatch.setattr(chain, "convolve", watched)
    kept, ours = gradients()
    assert replay or kept == (side == 5)
    monkeypatch.setattr(chain, "forget_input", lambda _: None)
    assert all(map(torch.equal, ours, gradients()[1]))


def test_a_frozen_norm_is_not_taken_for_a_layer_scale(kernel_device):
    layers = [FrozenBatchNorm2d(12), nn.ReLU(), conv(12, 12), FrozenBatchNorm2d(12), conv(12, 8)]
    ours = network(layers)[0].to(kernel_device)
    with mixed(kernel_device):
        ours(pictures(kernel_device))
    assert [step.name for step in steps_of(program(ours)) if step.covers] == ["chain"] * 3


class Near(nn.Module):
    """Each result is spelt nearly as a fused norm is, and means something else."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.ones(6, 1, 1)),
            nn.Parameter(torch.ones(6, 1, 1)),
        )
        self.conv, self.tracked = conv(8, 6), nn.InstanceNorm2d(6, track_running_stats=True)

    def response(self, x, p=2, pixels=(2, 3), channels=1):
        lengths = x.norm(p=p, dim=pixels, keepdim=True)
        shares = lengths / (lengths.mean(channels, keepdim=True) + 1e-6)
        return x + torch.addcmul(self.bias, self.weight, x * shares)

    def normed(self, x, over=1, power=2):
        centred = x - x.mean(1, keepdim=True)
        deviation = torch.sqrt(centred.pow(power).mean(over, keepdim=True) + 0.1)
        return self.weight * (centred / deviation) + self.bias

    def forward(self, x):
        x = self.conv(x)
        results = [self.response(x, p=1), self.response(x, pixels=(1, 2)), self.tracked(x)]
        results += [self.response(x, channels=0), self.normed(x, over=3), self.normed(x, power=4)]
        results += [
            F.layer_norm(x, (6,)),
            F.layer_norm(x.permute(0, 2, 1, 3), (6,)).transpose(1, 2),
        ]
        results += [F.layer_norm(x.permute(0, 2, 3, 1), (6, 6)).permute(0, 3, 1, 2)]
        results += [F.layer_norm(x.permute(0, 2, 3, 1), (6,)).permute(0, 3, 2, 1).transpose(2, 3)]
        return torch.stack([*results, self.response(x), self.normed(x), (x + x) / 2])


def test_what_only_looks_like_a_fused_norm_keeps_its_meaning(device):
    ours = accelerate(Near()).to(device)
    assert_as_plain(ours, torch.randn(3, 8, 6, 6, device=device))
    fused = [step.name for step in steps_of(program(ours)) if isinstance(step, InDtypes)]
    assert sorted(fused) == ["layer norm", "layer norm", "per-image norm"]
    assert "InstanceNorm with statistics" in explain(ours)


class OwnFactor(nn.Sequential):
    """A lone pixel has one value a channel, as a norm's parameters have."""

    def forward(self, x):
        x = super().forward(x)
        centred = x - x.mean(1, keepdim=True)
        x = x * (centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 0.1)) + x
        half = x.chunk(2, 1)[0]
        return half * half + half


@torch.no_grad()
def test_a_value_may_be_both_the_image_and_the_factor(device):
    ours = accelerate(OwnFactor(conv(8, 12), nn.ReLU()).to(device))
    assert_as_plain(ours, torch.randn(1, 8, 1, 1, device=device))
    assert program(ours).regions
