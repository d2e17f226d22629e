"""`python -m benchmarks`. Linux only: it reads CPU and memory from /proc."""
