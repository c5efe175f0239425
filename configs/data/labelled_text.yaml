root: null              # a table, a folder of classes, or a folder of train, val and test
text_column: null       # a heading or a number; by default the column that is plainly the texts
label_column: null      # likewise
split_column: null      # likewise, or none
group_column: null      # rows with one value here stay on one side of a split; none turns it off
group_pattern: null     # likewise for files: the first group of a regular expression on the path
encoding: null          # by default UTF-8, UTF-16, UTF-32 or Windows-1252, whichever a file is in

val_fraction: 0.1       # held out of each class, where the data has no val split
test_fraction: 0.0
split_seed: 0
folds: null             # cut the training texts into so many folds
fold: null              # the one that validates, from 0

tokens: null            # subwords, words or chars; by default those of the weights, else subwords
lowercase: null         # by default as for the weights, else true
max_vocabulary: null    # by default 16,000 subwords, or 300,000 words
batch_size: 32          # texts, on each rank
