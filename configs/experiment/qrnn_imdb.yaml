# @package _global_
# IMDb's sentiment. Set data.root to aclImdb, and weights to a run of qrnn_imdb_language.
defaults:
  - override /recipe: null
  - override /data: labelled_text
  - override /model: qrnn

task: text_classification

data:
  encoding: utf-8
