# torchvision's CIFAR-10, from root or ~/.cache/fusezoo/datasets.
defaults:
  - images
  - _self_

dataset: cifar10
