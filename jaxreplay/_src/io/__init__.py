"""Files, data sets, and moving contents between buffers."""
