"""Data movement: changes of layout, padding and nearest upsampling."""
