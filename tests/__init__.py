import os

import torch

# Triton reads this as it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
