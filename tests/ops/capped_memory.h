// The launchers ask the card for nothing but a block's most shared memory, and hold kernels to it.
#include <cuda_runtime.h>

#define cudaDeviceGetAttribute(value, attribute, device)                 \
  do {                                                                   \
    static_assert(attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin); \
    *(value) = SHARED_BYTES;                                             \
  } while (false)
