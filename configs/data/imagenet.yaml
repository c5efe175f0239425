# ImageNet-1k with its customary crops. root holds train/ and val/, each of synset folders.
defaults:
  - images
  - _self_

root: imagenet
image_size: 224
batch_size: 256
min_scale: 0.08
