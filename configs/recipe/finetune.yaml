# @package _global_
# From trained weights, at their own image size.
data:
  batch_size: 32
optim:
  lr: ${tuning.finetune_lr}
  backbone_lr_scale: ${tuning.finetune_backbone}
  weight_decay: 0.01
  schedule: linear
  warmup: 0.25
trainer:
  max_epochs: null
  gradient_clip_val: 1.0
sizing:
  rows:
    - {epochs: 30}
    - {min_pictures: 300, epochs: 24}
    - {min_pictures: 3000, epochs: 12}
  strong_epochs: 12
tuning:
  aux_heads: false  # torchvision's were never trained
