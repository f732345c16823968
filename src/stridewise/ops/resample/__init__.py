"""Linear and cubic interpolation, and sampling on a grid."""
