"""The portable implicit GEMM, for any layout on any device. Traces call it "pointer", since it uses
masked loads through pointers and no TMA."""
