"""What the commands do: the benchmarks, log replay, the doctor and the demo."""
