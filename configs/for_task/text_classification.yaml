# @package _global_
# From the labels alone.
model:
  embedding_size: 128
  hidden_size: 128
  num_layers: 2
  window: 3
  bidirectional: true
  max_tokens: 1024
  word_dropout: 0.2
  input_dropout: 0.3
  hidden_dropout: 0.2
  output_dropout: 0.2
  activation_penalty: null
  slowness_penalty: null

optim:
  lr: 3.0e-3
  weight_decay: 0.1
  warmup: 0.1

trainer:
  max_epochs: 4
