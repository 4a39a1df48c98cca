/* Replaces a toolkit header that the CUDA headers in PyTorch's wheels include and do not
 * bring. A toolkit's headers find their own copy first. This one gives host code the few macros
 * that it needs. */
#pragma once
// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names
#define __host__
#define __device__
#define __global__
#define __device_builtin__
#define __cudart_builtin__
#define __device_builtin_texture_type__
#define __device_builtin_surface_type__
#define __forceinline__ inline
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
// NOLINTEND(bugprone-reserved-identifier)
#define CUDARTAPI
#define CUDARTAPI_CDECL
