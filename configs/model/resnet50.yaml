# @package _global_
model:
  name: resnet50
tuning:
  sample_epochs: 3
