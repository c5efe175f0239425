# @package _global_
model:
  name: googlenet_v1
  stem: null  # imagenet or small; by default the weights', else to suit the pictures
tuning:
  lr: 3.0e-4  # no BN
  finetune_lr: 3.0e-4
  finetune_backbone: 0.1
