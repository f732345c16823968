"""The portable solver: masked loads through pointers, for any layout on any device."""
