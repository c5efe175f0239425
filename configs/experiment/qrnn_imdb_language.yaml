# @package _global_
# A language model of IMDb's training and unlabelled reviews, from which qrnn_imdb starts.
# Set data.root to aclImdb/train.
defaults:
  - override /recipe: null
  - override /data: text
  - override /model: qrnn

model:
  embedding_size: 400
  hidden_size: 1536
  num_layers: 4
  window: 2
  tied: true
  word_dropout: 0.02
  input_dropout: 0.1
  hidden_dropout: 0.1
  output_dropout: 0.1
  weight_dropout: 0.05

data:
  tokens: subwords
  lowercase: true
  encoding: utf-8
  batch_size: 128
  steps: 128

optim:
  lr: 2.0e-3
  betas: [0.9, 0.98]
  warmup: 0.05
  schedule: linear

trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
  gradient_clip_val: 0.5
