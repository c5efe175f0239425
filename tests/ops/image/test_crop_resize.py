"""What the shared checks can't see: the reference against torchvision, and bad tables."""

import pytest
import torch
from torchvision.transforms.v2 import functional as vision

from zoo.ops.image.crop_resize import crop_resize, crop_resize_reference

ROW = [0, 4, 5, 3, 1, 0, 0, 4, 5, 0]


def run(device, rows, pixels=None, size=3, **options):
    pixels = torch.full((60,), 7, dtype=torch.uint8) if pixels is None else pixels
    crops = torch.as_tensor(rows, dtype=torch.int64).view(-1, 10)
    tensors = (pixels, crops, torch.ones(3), torch.zeros(3))
    return crop_resize(*(tensor.to(device) for tensor in tensors), size, **options).cpu()


@pytest.mark.parametrize("box", [(2, 3, 30, 41), (5, 5, 6, 7), (-3, 30, 20, 25)])
def test_the_reference_is_torchvisions_resized_crop(box):
    picture = torch.randint(256, (3, 35, 47), dtype=torch.uint8)
    scale, bias = torch.rand(3), torch.rand(3)
    crops = torch.tensor([[0, 35, 47, 1, 35 * 47, *box, 1]])
    actual = crop_resize_reference(picture.flatten(), crops, scale, bias, (12, 9), bgr=True)
    expected = vision.resized_crop(picture.float(), *box, [12, 9]).flip(0, 2)
    expected = expected * scale.view(3, 1, 1) + bias.view(3, 1, 1)
    torch.testing.assert_close(actual[0], expected, rtol=1e-4, atol=1e-3)


def test_no_pictures(kernel_device):
    assert run(kernel_device, []).shape == (0, 3, 3, 3)


@pytest.mark.parametrize(
    ("column", "value"),
    [(0, 1), (0, -1), (1, 5), (1, 1 << 62), (2, -5), (3, -3), (4, 1 << 62), (5, 1 << 40), (7, 0)],
)
def test_a_row_that_points_outside_gives_nan_and_no_wild_read(kernel_device, column, value):
    out = run(kernel_device, [ROW, [*ROW[:column], value, *ROW[column + 1 :]]])
    torch.testing.assert_close(out[0], torch.full((3, 3, 3), 7.0))
    assert out[1].isnan().all()


def test_mismatched_arguments():
    pixels, crops, ones = torch.zeros(60, dtype=torch.uint8), torch.tensor([ROW]), torch.ones(3)
    for arguments in (
        (pixels.float(), crops, ones, ones, 3),
        (pixels, crops[:, :9], ones, ones, 3),
        (pixels, crops, ones[:2], ones, 3),
        (pixels, crops, ones.clone().requires_grad_(), ones, 3),
        (pixels, crops, ones, ones, 0),
    ):
        with pytest.raises(ValueError, match="must"):
            crop_resize(*arguments)


@pytest.mark.gpu
def test_offsets_past_32_bits_and_a_batch_over_65535():
    pixels = torch.zeros((1 << 32) + 60, dtype=torch.uint8, device="cuda")
    pixels[1 << 32 :] = 7
    out = run("cuda", [[1 << 32, *ROW[1:]]] * 70_000, pixels, dtype=torch.bfloat16)
    assert (out == 7).all()
