# Pictures in folders, tar shards or Parquet. With no root, the built-in sample of Fashion-MNIST.
dataset: null       # cifar10, cifar100 or fashion_mnist; their own groups set it
root: null
layout: auto        # classes: root's folders are the classes; names: a label is a file's name less its number
label_pattern: null # or the first group of this regular expression, sought in the file's path
labels: null        # a label table kept outside root, or one of several
file_column: null   # its column of file names, by heading or number, where that is not plain
label_column: null  # likewise of labels, or a list of columns; in shards, the field of a sample's JSON
split_column: null  # likewise of splits, or none
encoding: null      # of tables; by default UTF-8, UTF-16, UTF-32 or Windows-1252
train_split: null   # the folder, table, cell or word in shards' names that means train; rest: all other cells
val_split: null
test_split: null
group_column: null  # what must stay on one side of a split, or none; by default a column of repeated ids
group_pattern: null # likewise the first group of this regular expression in the path; by default Roboflow's
first_label: null   # 0 or 1: the number of the model's first class, where labels are numbers
download: true      # fetch a named dataset that root lacks

val_fraction: 0.1   # held out of each class where there is no val folder
test_fraction: 0.0  # likewise for test
split_seed: 0
folds: null         # cut the training split into this many folds, in place of val_fraction
fold: null          # the one that validates, from 0 (the default)

image_size: null    # one side or [height,width]; by default the weights', else 224, or a small picture's own
fit: null           # crop (the central square), squash or pad (the whole picture); by default the weights'
bit_depth: null     # the bits that 16-bit or float pictures use, such as 12
alpha: null         # white (the default) or grey behind transparency, or ignore a fourth band
batch_size: null    # for each device; by default the recipe's for this many pictures, else 64
augment: null       # none, basic (crop and flip) or strong (also TrivialAugment and erasing); by default the recipe's, else basic
crop: null          # resized (the default for photos), shift (for small pictures) or none (for squash and pad)
min_scale: 0.35     # the least share of a picture's area that a resized crop keeps
flip: null          # left to right; by default, unless the labels may tell left from right
vertical_flip: false
transform: null     # {_target_: ...}: your own augmentation of a Pillow picture, in place of ours
balanced: false     # draw every class equally often

workers: null       # reading processes; by default, to suit the cores
decoder: auto       # gpu, cpu, or auto: the GPU where it has JPEG hardware
cache_gb: null      # budget for decoded pictures; by default 30% of the device's free memory
strict: false       # stop at the first unreadable file
max_skipped: 0.05   # otherwise stop once this share of a split is unreadable
