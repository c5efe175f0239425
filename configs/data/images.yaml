# Pictures in folders. With no root, the built-in sample of Fashion-MNIST.
dataset: null       # cifar10, cifar100 or fashion_mnist; their own groups set it
root: null
labels: null        # a label table kept outside root, or one of several
label_column: null  # its column of labels, by heading or number, where that is not plain
download: true      # fetch a named dataset that root lacks

val_fraction: 0.1   # held out of each class where there is no val folder
test_fraction: 0.0  # likewise for test
split_seed: 0

image_size: null    # the weights' size; else 224 for folders and 32 for the small sets
batch_size: 64      # for each device
augment: basic      # none, basic (crop and flip) or strong (also TrivialAugment and erasing)
crop: null          # resized (the default for folders) or shift (for the small sets)
min_scale: 0.35     # the least share of a picture's area that a resized crop keeps
flip: true
balanced: false     # draw every class equally often

workers: null       # reading processes; by default, to suit the cores
decoder: auto       # gpu, cpu, or auto: the GPU where it has JPEG hardware
cache_gb: null      # budget for decoded pictures; by default 30% of the device's free memory
strict: false       # stop at the first unreadable file
max_skipped: 0.05   # otherwise stop once this share of a split is unreadable
