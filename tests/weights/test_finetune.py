import pytest
import torch

import zoo
from zoo.errors import UserError
from zoo.weights.finetune import freeze, split_parameters

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def saved_activations(model, images):
    """The heights of the feature maps that a forward pass keeps for backward."""
    heights = set()

    def note(tensor):
        if tensor.ndim == 4 and len(tensor) == len(images):
            heights.add(tensor.shape[2])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logits = model(images)
    return logits, heights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "stage", "height"),
    [("resnet18", "layer2", 8), ("shufflenet_v2", "stage2", 8), ("resnet18", "backbone", 0)],
)
def test_frozen_stages_stay_put_and_save_no_activations(name, stage, height, device):
    model = zoo.create_model(name, 3)
    freeze(model, stage)
    model.to(device, memory_format=torch.channels_last).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    images = torch.randn(5, 3, 64, 64, device=device).to(memory_format=torch.channels_last)
    logits, heights = saved_activations(model, images)
    logits.square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1).step()

    assert max(heights, default=0) <= height
    after = model.state_dict()
    moved = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    later = model.stages[model.stages.index(stage) + 1 :] if stage in model.stages else ()
    assert moved == {*later, "fc"} & {key.split(".")[0] for key in before}


@pytest.mark.parametrize("name", [name for name in zoo.list_models() if name != "qrnn"])
def test_freezing_the_backbone_leaves_exactly_the_head(name):
    with torch.device("meta"):
        model = zoo.create_model(name, 3)
    backbone, head = split_parameters(model)
    assert len(backbone) + len(head) == len(list(model.parameters()))
    freeze(model, "backbone")
    trainable = {key.rpartition(".")[0] for key, p in model.named_parameters() if p.requires_grad}
    assert trainable == set(model.heads)
    assert [list(map(id, part)) for part in split_parameters(model)] == [[], list(map(id, head))]


def test_a_mistyped_stage():
    with pytest.raises(UserError, match="Did you mean stage"):
        freeze(zoo.create_model("shufflenet_v2", width=0.5), "stage_3")
