"""Each module has `run(rig)`, which yields findings. bench/__main__.py lists them."""
