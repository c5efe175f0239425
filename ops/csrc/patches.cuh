// The channel order of an image that has been cut into patches.
#pragma once

#include "common.cuh"

namespace zoo {

// A channel of a patch, as a channel of the image and an offset in the patch.
struct Depth {
  int channel, y, x;

  __device__ __forceinline__ Depth(unsigned depth = 0, unsigned channels = 1, unsigned width = 1)
      : channel(depth % channels), y(depth / channels / width), x(depth / channels % width) {}
};

}  // namespace zoo
