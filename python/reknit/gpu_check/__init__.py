"""The check of the GPU path: `python -m reknit.gpu_check`."""
