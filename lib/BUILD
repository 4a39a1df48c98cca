load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//lib/core:layer.bzl", "layer")

layer(
    name = "frameworks/hooks",
    below = "//lib/core:api",
)

layer(
    name = "intercept",
    below = "//lib/features:interop",
)

cc_library(
    name = "all_headers",
    hdrs = ["intercept/route.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//lib/core:all_headers",
        "//lib/features:all_headers",
    ],
)

# Only for libunipool.so, and for tests of the core's insides.
cc_library(
    name = "objects",
    linkstatic = True,
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":frameworks/hooks",
        ":intercept",
        "//lib/features:interop",
        "//lib/features:ipc",
        "//lib/features:neighbours",
        "//lib/features:pinned",
        "//lib/features:profiler",
        "//lib/features:regions",
    ],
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

# For tf.load_library or TF_LoadLibrary. It looks for libunipool.so beside itself.
cc_binary(
    name = "libunipool_tensorflow.so",
    srcs = ["frameworks/tensorflow/plugin.c"],
    data = [":libunipool.so"],
    features = ["-default_link_libs"],
    linkopts = [
        "-ldl",
        "-Wl,-rpath,$$ORIGIN",
    ],
    linkshared = True,
    local_defines = ["_GNU_SOURCE"],
    visibility = ["//visibility:public"],
)
