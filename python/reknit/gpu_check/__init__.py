"""The check of the GPU path: `python -m reknit.gpu_check`. The list of its cases is in `cases.py`."""
