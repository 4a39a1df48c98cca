load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "example",
    srcs = ["example.c"],
    deps = ["@unipool"],  # short for @unipool//:unipool
)
