"""flashbax's interface, over our buffers."""
