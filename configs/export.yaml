ckpt: null
model: null
weights: null
frozen_bn: false

format: null # onnx, pt2 or safetensors; by default from the suffix of `out`, or else onnx
out: null # a folder or a file; by default the run folder, or else the current one
steps: 1 # tokens a call, for a language model in onnx or pt2
