# @package _global_
model:
  name: vgg19
tuning:
  lr: 1.0e-4  # no BN
  finetune_lr: 1.0e-4
  finetune_backbone: 0.1
  sample_epochs: 1
