# The keys of `zoo doctor`; `zoo doctor --help` explains them.
op: null
