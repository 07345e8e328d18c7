"""Performance gates, driven by the kernel records. See docs/gates.md."""
