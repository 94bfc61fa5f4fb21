"""Parts that need only `cp.async`, `ldmatrix` and `mma.sync`, which every GPU since Ampere has."""
