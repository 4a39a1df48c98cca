load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_library(
    name = "adapter_api",
    hdrs = ["core/adapter.h"],
    visibility = ["//:__subpackages__"],
    deps = ["//:headers"],
)

cc_library(
    name = "internal_headers",
    hdrs = glob(["core/*.h"]),
    visibility = ["//:__subpackages__"],
    deps = ["//:headers"],
)

# Only for libunipool.so, and for the test that fails the core's own allocations.
cc_library(
    name = "objects",
    srcs = glob([
        "core/*.c",
        "hooks/*.c",
    ]),
    copts = [
        "-std=c11",
        "-O2",
        "-fexceptions",
        "-fvisibility=hidden",
    ],
    linkopts = [
        "-ldl",
        "-pthread",
    ],
    linkstatic = True,
    local_defines = ["_GNU_SOURCE"],
    visibility = ["//tests:__subpackages__"],
    deps = [":internal_headers"],
    alwayslink = True,
)

cc_binary(
    name = "libunipool.so",
    additional_linker_inputs = ["exports.map"],
    features = [
        "-default_link_libs",
    ],
    linkopts = [
        "-Wl,--as-needed",
        "-Wl,-soname,libunipool.so",
        "-Wl,-z,nodelete",
        "-Wl,--version-script=$(location exports.map)",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [":objects"],
)
