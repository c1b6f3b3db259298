"""Side-by-side timings. `python -m benchmarks --help` lists the jobs."""
