"""How much memory large buffers, checkpoints and data sets take."""
