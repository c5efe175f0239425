"""Running a model on batches of one shape."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from zoo.fusion.stock import fixed_forward


class FullBatches(nn.Module):
    """On a GPU, pads a batch that is shorter than an earlier one, for a model that stays as it is.

    A last batch, or one that has lost an unreadable picture, then replays the others' graph. A new
    shape would have cuDNN plan every convolution again, which takes longer than many batches.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._size = 0
        self._forwards: dict[Hashable, Callable[[Tensor], Tensor]] = {}

    def forward(self, images: Tensor) -> Tensor:
        count = len(images)
        self._size = max(self._size, count)
        if count == self._size or not images.is_cuda:
            return self._run(images)
        shape, layout = (self._size, *images.shape[1:]), torch.channels_last
        padded = torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=layout)
        padded[:count], padded[count:] = images, images[:1]
        return self._run(padded)[:count]

    def _run(self, images: Tensor) -> Tensor:
        form = (images.shape, images.stride(), images.dtype, images.device)
        if form not in self._forwards:
            self._forwards[form] = fixed_forward(self.model, images)
        return self._forwards[form](images)
