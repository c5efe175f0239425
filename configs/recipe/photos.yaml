# @package _global_
# From scratch on a folder. Few pictures get more epochs and smaller batches, for enough updates.
data:
  image_size: ${tuning.photo_size}
optim:
  name: ${tuning.optimizer}
  lr: ${oc.select:tuning.${optim.name}_lr,${tuning.lr}}
  schedule: linear
loss:
  label_smoothing: 0.1
trainer:
  max_epochs: null
sizing:
  strong_epochs: 30
  rows:
    - {epochs: 120, batch_size: 32}
    - {min_pictures: 3000, epochs: 60, batch_size: 64}
    - {min_pictures: 20000, max_side: 64, epochs: 50, batch_size: 128}
    - {min_pictures: 20000, max_side: 40, epochs: 50, batch_size: 512}
