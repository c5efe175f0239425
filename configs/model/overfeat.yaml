# @package _global_
model:
  name: overfeat
tuning:
  lr: 1.0e-4  # no BN
  finetune_lr: 1.0e-4
  finetune_backbone: 0.1
  photo_size: 231
  small_size: 72
  sample_epochs: 1
