# The keys of `zoo bench`; `zoo bench --help` explains them.
model: null
op: null
precision: null
sides: null
compile_for: null
batch_size: null
image_size: null
seconds: 0.2
strict: true
profile: 0
jobs: null
tuners: 1
kernels: ${oc.env:ZOO_KERNELS,auto}
accelerator: auto
input: null
out: null
