# @package _global_
model:
  name: resnet50
  stem: null  # imagenet or small; by default the weights', else to suit the pictures
tuning:
  optimizer: muon
  lr: 3.0e-3
  sample_lr: 1.0e-3
  sample_epochs: 3
