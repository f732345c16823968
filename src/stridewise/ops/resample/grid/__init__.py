"""`grid_sample`, and its gradient with respect to the grid."""
