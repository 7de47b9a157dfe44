"""The CUDA back end. Under TRITON_INTERPRET=1 all of it but graph capture runs on a CPU too."""
