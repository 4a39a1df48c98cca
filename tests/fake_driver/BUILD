load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "cuda_api",
    hdrs = ["cuda.h"],
    deps = ["//lib/core:cuda_declarations"],
)

# One file compiles in a third of the time, most of which goes on the standard headers.
genrule(
    name = "joined",
    srcs = glob(["*.cc"]),
    outs = ["joined.cc"],
    cmd = "for source in $(SRCS); do echo \"#line 1 \\\"$$source\\\"\"; cat $$source; done >$@",
)

cc_binary(
    name = "libcuda.so.1",
    testonly = True,
    srcs = [":joined"] + glob(["*.h"]),
    copts = ["-O2"],
    linkopts = [
        "-pthread",
        "-Wl,-soname,libcuda.so.1",
    ],
    linkshared = True,
    deps = [":cuda_api"],
)

# The core's dlopen finds this one, because it is already loaded under the driver's soname.
cc_library(
    name = "fake_driver",
    testonly = True,
    srcs = [":libcuda.so.1"],
    hdrs = ["control.h"],
    linkstatic = True,
    deps = [":cuda_api"],
)
