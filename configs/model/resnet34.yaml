# @package _global_
model:
  name: resnet34
  stem: null  # imagenet or small; by default the weights', else to suit the pictures
tuning:
  optimizer: muon
  finetune_lr: 3.0e-3
  sample_epochs: 3
