# torchvision's Fashion-MNIST, from root or ~/.cache/fusezoo/datasets.
defaults:
  - images
  - _self_

dataset: fashion_mnist
