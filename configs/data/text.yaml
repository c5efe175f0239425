root: null              # a text file, a folder of documents, or one of train, valid and test; by default Python's help topics
tokens: null            # chars, words or subwords; by default those of the weights, else chars
lowercase: null         # by default as for the weights, else false
batch_size: 32          # stretches of the text read side by side, on each rank
steps: 64               # tokens that backpropagation reaches back
max_vocabulary: null    # by default 16,000 subwords, or 300,000 words, beyond which the rarer are <unk>
encoding: null          # by default UTF-8, UTF-16, UTF-32 or Windows-1252, whichever the file is in
