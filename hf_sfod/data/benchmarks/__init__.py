"""The papers' benchmarks: detection of their downloads, and readers that follow the papers' protocol."""
