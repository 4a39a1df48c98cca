"""How the GoogleTest suites of libunipool.so are built."""

load("@rules_cc//cc:defs.bzl", "cc_test")

# buildifier: disable=unnamed-macro
def suites(sources, single_threaded = []):
    """One test for each source. Those named contract_* also run on a GPU, by tools/test_gpu.

    Args:
      sources: files named *_test.cc.
      single_threaded: those that start no threads, which ThreadSanitizer skips.
    """
    for source in sources:
        cc_test(
            name = source.removesuffix(".cc"),
            size = "small",
            srcs = [source],
            tags = ["no_tsan"] if source in single_threaded else [],
            deps = [
                "//:unipool",
                "//tests/core:main",
                "//tests/core:support",
            ],
        )
