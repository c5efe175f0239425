# @package _global_
# From scratch on Fashion-MNIST or CIFAR: what `photos` does for a folder of such pictures.
defaults:
  - photos
  - _self_

data:
  image_size: ${tuning.small_size}
