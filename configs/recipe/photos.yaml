# @package _global_
# From scratch on a folder of photos.
data:
  image_size: ${tuning.photo_size}
optim:
  lr: ${tuning.lr}
loss:
  label_smoothing: 0.1
trainer:
  max_epochs: 60
