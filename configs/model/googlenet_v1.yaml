# @package _global_
model:
  name: googlenet_v1
tuning:
  lr: 3.0e-4  # no BN
  finetune_lr: 3.0e-4
