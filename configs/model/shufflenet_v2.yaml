# @package _global_
model:
  name: shufflenet_v2
  stem: null  # imagenet or small; by default the weights', else to suit the pictures
  width: null  # 0.5, 1.0, 1.5 or 2.0; by default the weights', else 1.0
tuning:
  optimizer: muon
  lr: 3.0e-3
  sample_epochs: 6
