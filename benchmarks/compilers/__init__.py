"""What the compilers of accelerators make of our steps. Nothing is run."""
