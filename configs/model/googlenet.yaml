# @package _global_
model:
  name: googlenet
  stem: null  # imagenet or small; by default the weights', else to suit the pictures
  aux_logits: ${tuning.aux_heads}
  transform_input: null  # as the weights need
tuning:
  optimizer: muon
