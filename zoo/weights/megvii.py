"""The ShuffleNet v1 checkpoints of megvii-model/ShuffleNet-Series. Their keys are ours."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from zoo.models.shufflenet import STAGE_WIDTH
from zoo.weights.preprocessing import Preprocessing

# BGR in 0–255, resized as OpenCV does it.
PREPROCESSING = Preprocessing(antialias=False, mean=(0.0,) * 3, std=(1 / 255,) * 3, bgr=True)


def is_release(content: Any) -> bool:
    """Whether a file is laid out as their script saves it: a DataParallel's, and nothing else."""
    state = content.get("state_dict") if isinstance(content, Mapping) and len(content) == 1 else ()
    return bool(state) and all(key.startswith("module.") for key in state)  # type: ignore[union-attr]


def implied_options(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Read `groups` and `width` off the second unit's last grouped convolution."""
    weight = state.get("features.1.branch_main_2.0.weight")
    if weight is None or weight.ndim != 4 or weight.numel() == 0:
        return {}
    channels, inputs_per_group = weight.shape[:2]
    groups = channels // 4 // inputs_per_group
    if groups not in STAGE_WIDTH:
        return {}
    return {"groups": groups, "width": channels / STAGE_WIDTH[groups]}
