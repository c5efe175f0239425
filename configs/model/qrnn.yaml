# @package _global_
# A small model that learns a megabyte of characters on a CPU. experiment=qrnn_ptb has a large one.
task: language

model:
  name: qrnn
  embedding_size: 48
  hidden_size: 256
  num_layers: 2
  window: 4
  pooling: fo
  tied: false
  zoneout: 0.0
  word_dropout: 0.0
  input_dropout: 0.0
  hidden_dropout: 0.05
  output_dropout: 0.05
  weight_dropout: 0.0
  activation_penalty: 0.0
  slowness_penalty: 0.0

optim:
  name: adamw
  lr: 8.0e-3
  weight_decay: 0.1
  warmup: 0.05

trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
