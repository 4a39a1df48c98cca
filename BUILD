load("@rules_cc//cc:defs.bzl", "cc_library")

exports_files(["LICENSE"])

cc_library(
    name = "headers",
    hdrs = glob(["include/unipool/*.h"]),
    includes = ["include"],
    visibility = ["//:__subpackages__"],
)

# Always the shared object, so that a process has one pool however many parts of it link this.
cc_library(
    name = "unipool",
    srcs = ["//lib:libunipool.so"],
    linkstatic = True,
    visibility = ["//visibility:public"],
    deps = [":headers"],
)
