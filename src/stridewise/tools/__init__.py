"""What the commands do: the benchmark, the sweep and the demo."""
