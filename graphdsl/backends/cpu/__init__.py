"""The CPU back end: vector code through LLVM, on every core."""
