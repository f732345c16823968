"""The fusion rules that `fuse` and the compile backend share. They rewrite an FX graph."""
