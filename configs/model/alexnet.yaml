# @package _global_
model:
  name: alexnet
tuning:
  lr: 3.0e-4  # no BN
  finetune_lr: 3.0e-4
  finetune_backbone: 0.1
  small_size: 64
  sample_epochs: 2
