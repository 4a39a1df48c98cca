"""How the GoogleTest suites of libunipool.so are built."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

# buildifier: disable=unnamed-macro
def suites(sources, single_threaded = [], also_mapped = []):
    """One test for each source. Those named contract_* also run on a GPU, by tools/test_gpu.

    Args:
      sources: files named *_test.cc.
      single_threaded: those that start no threads, which ThreadSanitizer skips.
      also_mapped: those that run a second time, on mapped pages.
    """
    for source in sources:
        name = source.removesuffix(".cc")
        cc_library(
            name = name + "_cases",
            testonly = True,
            srcs = [source],
            linkstatic = True,
            tags = ["manual"],
            deps = [
                "//:unipool",
                "//tests/core:main",
                "//tests/core:support",
            ],
            alwayslink = True,
        )
        cc_test(
            name = name,
            size = "small",
            tags = ["no_tsan"] if source in single_threaded else [],
            deps = [name + "_cases"],
        )
        if source in also_mapped:
            cc_test(
                name = name + "_mapped",
                size = "small",
                env = {"UNIPOOL_POOL": "mapped"},
                # The model test covers mapped pages under ThreadSanitizer.
                tags = ["no_tsan"],
                deps = [name + "_cases"],
            )
