// What the other kinds of memory need to know of mapped pages.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_MAPPINGS_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_MAPPINGS_H_

#include "tests/fake_driver/model.h"

namespace fake {

// Whether every one of the bytes is mapped.
bool is_mapped(CUdeviceptr address, size_t size = 1);
// As `use` and `require_peer_access`, for bytes that are mapped.
void use_mapped(const Stream &stream, Step step, CUdeviceptr address, size_t size, Access access);
void require_mapped_access(const Stream &stream, CUdeviceptr address);
CUresult describe_mapped(void *value, int attribute, CUdeviceptr address);

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_MAPPINGS_H_
