# torchvision's CIFAR-100, from root or ~/.cache/fusezoo/datasets.
defaults:
  - images
  - _self_

dataset: cifar100
