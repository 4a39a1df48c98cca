"""Zero-copy interop: a borrowed array is not reused until the borrower's work has ended."""
