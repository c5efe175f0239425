# @package _global_
model:
  name: googlenet_v2
  stem: null  # imagenet or small; by default the weights', else to suit the pictures
tuning:
  optimizer: muon
  sample_epochs: 3
