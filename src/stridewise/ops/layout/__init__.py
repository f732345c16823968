"""Moving elements about: changes of layout, padding and nearest upsampling."""
